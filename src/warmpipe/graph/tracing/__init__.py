"""Turns a call into an exported program, without disturbing the module.

Start at `attempts.trace`. It makes an eager `trial` run, and then calls `export` until one works.
"""
