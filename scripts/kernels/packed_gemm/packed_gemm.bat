@echo off
python "%~dp0..\..\workflow.py" packed_gemm %*
exit /b %errorlevel%
