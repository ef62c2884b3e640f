@echo off
python "%~dp0..\..\workflow.py" conv %*
exit /b %errorlevel%
