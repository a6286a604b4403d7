"""Lists, pins, prunes and repairs the entries of a remote."""
