"""Loads compiled graphs and runs them."""
