"""Locks that keep several processes from doing the same work."""
