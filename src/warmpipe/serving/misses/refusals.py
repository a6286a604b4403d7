"""What an attachment has learnt from its builds, so that it starts none that would be in vain."""

import contextlib
import copy
import time
from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from warmpipe.errors import WarmpipeError
from warmpipe.graph.call import Call, Signature
from warmpipe.graph.errors import Disagreement, ModelFault, TooManyVariants
from warmpipe.keys import explain
from warmpipe.keys.key import Key, Request
from warmpipe.keys.manifest import Failure
from warmpipe.keys.matching import differences
from warmpipe.serving.misses.graphs import Failed, GraphTable
from warmpipe.serving.options import AttachOptions
from warmpipe.store import Store

_RETRIES, RETRY_SECONDS = 2, 60

Variants = list[tuple[Key, bytes]]
"""The key and structure of each build that counts towards `max_variants`."""


class Setbacks:
    """The failures in the table and in the store, and the variants of each module."""

    def __init__(self, table: GraphTable, store: Store, options: AttachOptions) -> None:
        self._table, self._store, self._options = table, store, options
        self._variants: defaultdict[object, Variants] = defaultdict(list)

    def variants(self, call: Call) -> Variants:
        return self._variants[call.lineage]

    def note(
        self,
        signature: Signature,
        error: WarmpipeError,
        numbers: tuple[float, ...],
        key: Key | None,
    ) -> None:
        """A machine's trouble may pass, so that gets further tries."""
        row = Failed(copy.copy(error), numbers, key)  # The error's traceback holds the module.
        earlier = [each for each in self._table.rows(Failed, signature) if each.numbers == numbers]
        if not isinstance(error, ModelFault | Disagreement) and len(earlier) < _RETRIES:
            row.until = time.monotonic() + RETRY_SECONDS
        self._table.add(signature, row)

    def require_buildable(self, call: Call, *, warming: bool) -> None:
        request, most = call.request, self._options.max_variants
        if self._options.retry and not self._failed_here(request):
            for failure in self._stored(request):
                self._store.forget(failure)
        self.refuse_known(request, warming=warming)
        if len(variants := self.variants(call)) >= most:
            (key, old), new = variants[-1], call.fingerprint.structure
            found = explain.with_structure(differences(key, request), old, new)
            raise TooManyVariants(
                f"it has had {most} graphs built, and this keeps changing:\n"
                f"{explain.table(found)}\n"
                "Keep it steady, use dynamic=True for sizes, or raise max_variants"
            )

    def refuse_known(self, request: Request, *, warming: bool) -> None:
        """Raises what building would. `warming` tries again, unless the model was at fault."""
        for error in self._failed_here(request):
            if isinstance(error, ModelFault) or not warming:
                raise copy.copy(error)
        for failure in self._stored(request):
            fault = ModelFault(explain.printable(failure.reason), try_blocks=failure.try_blocks)
            fault.conditions = failure.key.call.conditions
            raise fault

    @contextlib.contextmanager
    def remembering(
        self, signature: Signature, key: Key, structure: bytes, variants: Variants
    ) -> Iterator[None]:
        """Only a failure that would come again counts as a variant."""
        try:
            yield
        except Disagreement:
            variants.append((key, structure))
            raise
        except ModelFault as fault:
            key = replace(
                key.with_revision(""), call=replace(key.call, conditions=fault.conditions)
            )
            variants.append((key, structure))
            self._table.add(signature, Failed(copy.copy(fault), None, key))
            self._store.remember(Failure(key, str(fault), fault.try_blocks))
            raise

    def _failed_here(self, request: Request) -> list[WarmpipeError]:
        rows = (row for row in self._table.rows(Failed) if time.monotonic() < row.until)
        return [row.error for row in rows if row.key and not differences(row.key, request)]

    def _stored(self, request: Request) -> list[Failure]:
        stored = self._store.failures(request)
        return [failure for failure in stored if not differences(failure.key, request)]
