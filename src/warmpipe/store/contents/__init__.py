"""Reads and writes each kind of file that a cache holds."""
