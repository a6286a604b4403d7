"""Signs entries, and decides which entries of a remote to trust."""
