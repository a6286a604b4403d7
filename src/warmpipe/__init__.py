"""A cache of compiled graphs for diffusers pipelines."""
