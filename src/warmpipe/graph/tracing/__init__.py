"""Turns a call into an exported program, without disturbing the module."""
