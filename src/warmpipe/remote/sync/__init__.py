"""Copies entries between the store and a remote."""
