@echo off
python "%~dp0..\..\workflow.py" moe %*
exit /b %errorlevel%
