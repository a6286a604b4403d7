"""Lists, pins, prunes and verifies the entries of a cache folder."""
