"""Remotes: folders, Hub repos and object stores that hold entries in the store's layout."""

from warmpipe.remote.sync.read_through import ReadThrough

__all__ = ["ReadThrough"]
