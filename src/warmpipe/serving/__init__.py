"""Answers an attached model's calls. `calls/component.py` shows the flow of one."""
