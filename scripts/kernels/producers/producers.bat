@echo off
python "%~dp0..\..\workflow.py" producers %*
exit /b %errorlevel%
