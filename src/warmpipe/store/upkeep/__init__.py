"""Lists, pins, prunes and verifies entries. A cache folder is one back end of this."""
