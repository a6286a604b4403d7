"""Builds what the cache lacks, within the cap on variants, and remembers what can't be built."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from warmpipe import explain
from warmpipe.graph.failures import ModelFault, TooManyVariants
from warmpipe.graph.state.call import Call
from warmpipe.key import Key, Request
from warmpipe.manifest import Failure
from warmpipe.matching import differences
from warmpipe.pipeline.options import Options
from warmpipe.pipeline.reporting import Reporter, logger
from warmpipe.resolver import Built, Found, Resolver, Wanted


class Builder:
    def __init__(self, resolver: Resolver, options: Options, reporter: Reporter) -> None:
        self._resolver = resolver
        self._options = options
        self._reporter = reporter
        self._attempts: Counter[str] = Counter()
        self._latest: dict[str, tuple[Key, bytes]] = {}
        self._retried: set[str] = set()
        self.built: set[str] = set()
        """The ids of the entries that this builder compiled."""

    def build(self, call: Call, wanted: Wanted, announce: Callable[[], None]) -> Found:
        """Traces only once it has the lock: most that wait for it find the graph built."""
        self._require_buildable(wanted)
        return self._resolver.build(
            wanted,
            lambda: self._trace(call, wanted, announce)(None),
            wait=self._options.wait_for_others,
        )

    def prepare(
        self, call: Call, wanted: Wanted, announce: Callable[[], None]
    ) -> Callable[[threading.Event], Found]:
        """Traces now, while the module is as it was called. The rest can run in any thread."""
        self._require_buildable(wanted)
        finish = self._trace(call, wanted, announce)
        return lambda stop: self._resolver.build(wanted, lambda: finish(stop), cancelled=stop)

    def _require_buildable(self, wanted: Wanted) -> None:
        request = wanted.request
        if self._options.retry and request.key.id not in self._retried:
            self._retried.add(request.key.id)
            self._resolver.forget_failures(request)
        self.refuse_known_failure(request)
        kind = request.key.model.component
        if self._attempts[kind] >= self._options.max_variants:
            key, structure = self._latest[kind]
            found = explain.with_structure(differences(key, request), structure, wanted.structure)
            raise TooManyVariants(
                f"it has had {self._options.max_variants} graphs built, and this keeps changing:\n"
                f"{explain.table(found)}\nKeep it steady, use dynamic=True for sizes, "
                "or raise max_variants"
            )

    def refuse_known_failure(self, request: Request) -> None:
        if failure := self._resolver.known_failure(request):
            raise ModelFault(explain.printable(failure.reason), try_blocks=failure.try_blocks)

    def _trace(
        self, call: Call, wanted: Wanted, announce: Callable[[], None]
    ) -> Callable[[threading.Event | None], Built]:
        from warmpipe.graph.build import Build  # A hit needs none of the tracer.

        request = wanted.request
        kind = request.key.model.component
        self.refuse_known_failure(request)  # The lock's last holder may have just failed.
        self._attempts[kind] += 1
        self._latest[kind] = request.key, wanted.structure
        logger.info("tracing %s", kind)
        with self._remembering_faults(wanted):
            build = Build(call, dynamic=self._options.dynamic)
        announce()

        def finish(cancelled: threading.Event | None) -> Built:
            logger.info("compiling %s", kind)
            with self._remembering_faults(wanted):
                built = build.finish(cancelled)
            logger.info("compiled %s as %s in %.0f s", kind, built.key.id[:8], built.seconds)
            self._latest[kind] = built.key, wanted.structure
            self.built.add(built.key.id)
            self._reporter.add(compiles=1, seconds_spent=built.seconds)
            return built

        return finish

    @contextlib.contextmanager
    def _remembering_faults(self, wanted: Wanted) -> Iterator[None]:
        try:
            yield
        except ModelFault as fault:
            key = wanted.request.key.with_revision("")
            key = replace(key, call=replace(key.call, conditions=fault.conditions))
            self._latest[key.model.component] = key, wanted.structure
            self._resolver.remember(Failure(key, str(fault), fault.try_blocks))
            raise
