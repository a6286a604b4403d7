"""Answers an attached model's calls. `component.py` shows the flow of one."""
