"""Remotes: folders, Hub repos and object stores that hold entries in the store's tree."""
