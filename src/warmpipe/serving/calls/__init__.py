"""Intercepts a module's calls and answers them. `component.py` shows the flow of one."""
