"""The private torch names that a serving process uses, and what differs between versions."""
