"""Compares a graph with eager code, on real and on made-up values."""
