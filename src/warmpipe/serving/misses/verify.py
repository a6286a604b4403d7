"""Decides which compiled calls are compared with eager code, and keeps the results."""

import copy
import random
from collections.abc import Callable

from warmpipe.graph.call import Call
from warmpipe.graph.errors import BadMoment, Disagreement, OutOfMemory
from warmpipe.graph.runtime.runner import Outcome
from warmpipe.keys.manifest import BlobRef
from warmpipe.serving.misses import comparison_notes
from warmpipe.serving.misses.outcomes import Ready
from warmpipe.serving.stats import Reporter
from warmpipe.store import Store
from warmpipe.store.contents.counters import Verdict
from warmpipe.system import settings

_random = random.SystemRandom()  # It leaves the program's own random numbers alone.


class Verifier:
    """Runs one attachment's graphs, and compares a share of their calls with eager code.

    It also compares the first real call of a graph that was built without weights.
    """

    def __init__(self, store: Store, reporter: Reporter, *, has_real_weights: bool) -> None:
        self._store, self._reporter = store, reporter
        self._has_real_weights = has_real_weights
        self._share = settings.share("VERIFY")
        self._proven: set[str] = set()
        self._wrong: dict[BlobRef, Disagreement] = {}

    def run(
        self, graph: Ready, call: Call, count: Callable[[Verdict], None], *, capture: bool
    ) -> Outcome:
        """Runs the call. Raises `Disagreement` for a graph that has failed such a comparison."""
        manifest = graph.entry.manifest
        if self._wrong and (error := self._wrong.get(manifest.blobs["package"])):
            raise copy.copy(error)
        is_owed = graph.runner.built_without_weights and self._is_unproven(graph)
        if not (is_owed or (self._share and _random.random() < self._share)):
            return graph.runner(call, capture=capture)
        try:
            outcome = graph.runner(call, capture=capture, compare=True)
        except Disagreement as error:
            self._wrong[manifest.blobs["package"]] = copy.copy(error)
            count("disagreed")
            self._reporter.add(disagreements=1)
            cited_id = self._store.original_id(manifest)
            name = f"graph {cited_id[:8]} for {manifest.key.model.component}"
            self._reporter.warn_once(f"{name} is no longer used: {error}", manifest.id)
            raise
        except (BadMoment, OutOfMemory):  # This call shows nothing about the graph.
            count("inconclusive")
            if is_owed or call.answer or call.has_had_effects:
                raise
        else:
            count("agreed")
            if is_owed:
                self._proven.add(manifest.id)
                comparison_notes.add(self._store, manifest)
            return outcome
        return graph.runner(call, capture=capture)

    def _is_unproven(self, graph: Ready) -> bool:
        manifest = graph.entry.manifest
        if manifest.id not in self._proven and self._has_real_weights:
            if not comparison_notes.find(self._store, manifest):
                return True
            self._proven.add(manifest.id)
        return False
