"""Reads a remote's manifests, blobs and notes of use."""
