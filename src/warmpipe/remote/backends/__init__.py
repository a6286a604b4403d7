"""The kinds of remote. Each has a file, and a row in `kinds.py`."""
