"""Compares a graph with eager code, on real and on made-up values.

Start at `example.Example`. It keeps a `Reference` for each set of values, and checks a graph
against each by the rules in `agreement`. `variations` makes every eager run but the real one.
"""
