@echo off
python "%~dp0..\..\workflow.py" gemm %*
exit /b %errorlevel%
