"""The graphs that one attachment has loaded."""

import time

from warmpipe.graph.call import Call, Signature
from warmpipe.graph.runtime.runner import Runner
from warmpipe.keys.manifest import Found
from warmpipe.serving.misses import savings
from warmpipe.serving.misses.outcomes import Ready
from warmpipe.serving.options import AttachOptions
from warmpipe.serving.stats import Reporter
from warmpipe.store import Store
from warmpipe.system import forks


class LoadedGraphs:
    """The graphs by call signature. Reading takes no lock."""

    def __init__(self, store: Store, reporter: Reporter, options: AttachOptions) -> None:
        self.built_here: set[str] = set()
        """The ids of the entries that this attachment built. Loading those counts as no hit."""
        self.reused_here: set[str] = set()
        """The ids of those that it built around the library of another entry."""
        self._store, self._reporter = store, reporter
        self._is_serving = not options.ahead_of_time
        self._graphs: dict[Signature, tuple[Ready, ...]] = {}
        self._lock = forks.ChildSafeLock()

    def find(self, call: Call) -> Ready | None:
        for graph in self._graphs.get(call.signature, ()):
            if call.meets(graph.entry.manifest):
                return graph
        return None

    def all(self) -> list[Ready]:
        return [graph for graphs in list(self._graphs.values()) for graph in graphs]

    def load(self, signature: Signature, started: float, found: Found) -> Ready:
        """Makes an entry serve the signature. `started` is when the search for it began."""
        manifest, device = found.manifest, signature[1]
        with self._lock():
            # Revisions share a runner. Two builds of one key may differ in their blobs.
            for other in self.all():
                held = other.entry.manifest
                key = held.key.with_revision(manifest.key.model.revision)
                if (key, held.blobs, other.runner.device) == (manifest.key, manifest.blobs, device):
                    graph = Ready(Found(manifest, other.entry.blobs), other.runner)
                    break
            else:
                graph = Ready(found, Runner(manifest.key, found.blobs, device))
                if manifest.id not in self.built_here:
                    spent = time.monotonic() - started
                    # `cachectl build` only fills the cache. The starts that follow are spared.
                    saved = savings.note_load(manifest, spent) if self._is_serving else 0.0
                    self._reporter.add(loads=1, seconds_spent=spent, seconds_saved=saved)
                    self._store.count("hit", seconds=saved)
            self._graphs[signature] = (graph, *self._graphs.get(signature, ()))
        return graph

    def remove(self, signature: Signature, graph: Ready) -> None:
        with self._lock():
            others = (each for each in self._graphs.get(signature, ()) if each is not graph)
            self._graphs[signature] = tuple(others)

    def clear(self) -> None:
        self._graphs = {}
