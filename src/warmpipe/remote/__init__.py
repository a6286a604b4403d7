"""Remotes: folders, Hub repos and object stores that hold entries in the store's layout."""

from warmpipe.remote.sync.read_through import Fetched, ReadThrough

__all__ = ["Fetched", "ReadThrough"]
