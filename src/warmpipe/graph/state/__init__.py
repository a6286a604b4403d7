"""Describes a live module and a call to it, and notices when the module changes."""
