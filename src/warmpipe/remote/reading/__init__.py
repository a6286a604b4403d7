"""Reads a remote's manifests, blobs and records of use."""
