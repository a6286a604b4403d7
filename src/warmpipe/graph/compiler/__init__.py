"""Turns an exported program into a library, in a child process."""
