"""Fills, ages and inspects cache folders."""

import os
import time

from support.entries import make_entry

DAY = 86_400


def add(store, *, days_unused=0, **fields):
    manifest = store.publish(*make_entry(**fields))
    if days_unused:
        age(store.tree.used / manifest.id, days_unused)
    return manifest


def package_file(store, manifest):
    return store.tree.blob(manifest.blobs["package"].digest)


def age(path, days):
    """Makes a file, or a folder and all in it, this old."""
    then = time.time() - days * DAY
    for each in (path, *path.rglob("*")):
        os.utime(each, (then, then), follow_symlinks=False)


def snapshot(root):
    """Differs after any write."""
    return {path: path.lstat().st_mtime_ns for path in (root, *root.rglob("*"))}


def temporaries(root):
    return [*root.rglob("*.tmp"), *root.rglob("*.doomed")]
