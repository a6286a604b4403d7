"""Handles a call whose graph is not loaded yet. Start reading at `resolve.py`."""
