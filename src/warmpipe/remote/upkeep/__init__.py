"""A remote, as a back end of upkeep."""
