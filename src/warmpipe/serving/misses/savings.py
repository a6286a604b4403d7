"""Counts the build time that the cache has really spared this process.

Without a cache, a process would compile each graph once. So a graph saves nothing if this process
has built it or loaded it before, in any attachment and under any revision.
"""

from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Manifest

_obtained: set[str] = set()


def note_build(key: Key) -> None:
    _obtained.add(key.with_revision("").id)


def note_load(manifest: Manifest, seconds_spent: float) -> float:
    """Returns the seconds that loading this graph has saved."""
    graph = manifest.key.with_revision("").id
    if graph in _obtained:
        return 0.0
    _obtained.add(graph)
    return max(0.0, manifest.build_seconds - seconds_spent)
