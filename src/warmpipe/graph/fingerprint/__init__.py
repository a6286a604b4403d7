"""Describes a module's state and code, and notices when they change."""
