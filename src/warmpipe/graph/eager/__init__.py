"""Runs a copy of a call in eager code, to learn what it reads and what it changes."""
