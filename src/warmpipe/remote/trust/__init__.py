"""Signs entries and records, and decides which of a remote's to trust."""
