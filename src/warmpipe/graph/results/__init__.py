"""Describes what a call returns, and rebuilds that from a graph's flat list of tensors."""
