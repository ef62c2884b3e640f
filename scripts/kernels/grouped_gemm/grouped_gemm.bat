@echo off
python "%~dp0..\..\workflow.py" grouped_gemm %*
exit /b %errorlevel%
