"""Every reason for having no graph: how long it lasts, who shares it, and what the user is told."""

import copy
import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from warmpipe.errors import CacheMiss, CompileError, StoreError, WarmpipeError
from warmpipe.graph.call import Call, Identity, Signature
from warmpipe.graph.device import gpu_memory
from warmpipe.graph.errors import (
    BadCall,
    BadMoment,
    Disagreement,
    ModelFault,
    Opaque,
    OutOfMemory,
    TooManyVariants,
    Unsupported,
    summary,
)
from warmpipe.keys import explain
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Failure, Found
from warmpipe.keys.matching import differences
from warmpipe.serving.misses import warmup
from warmpipe.serving.misses.outcomes import InParts, Ready, Refused
from warmpipe.serving.misses.scheduler import Job
from warmpipe.serving.options import AttachOptions
from warmpipe.store import Store
from warmpipe.system import forks, signals


class Regional(WarmpipeError):
    """The user asked for the component to be served in parts."""


class Rule(NamedTuple):
    """What follows from one kind of reason."""

    seconds: float
    """How long equal calls are refused without a new attempt."""
    tries: float = math.inf
    """After this many failed attempts, the reason lasts for as long as the attachment."""
    try_parts: bool = False
    """Whether the module's parts may be free of the cause."""
    shared: bool = False
    """Whether the cache tells other processes to go straight to the parts."""
    label: str = "machine fault"
    """What `cachectl stats` calls it."""
    advice: str = "Remove that cause; `cachectl doctor` checks the machine."


_MACHINE_TROUBLE = Rule(60, tries=3)

RULES: dict[type[WarmpipeError], Rule] = {
    # The cache lacks the graph, or a remote failed. Another machine may add it soon.
    CacheMiss: Rule(30, label="miss", advice=explain.BUILD_ADVICE),
    WarmpipeError: Rule(30, label="remote fault"),
    # This call can't be used to check a graph, for example because eager code returns NaN.
    BadMoment: Rule(0, label="unusable call"),
    # This machine has no compiler, memory or disk space. That may pass.
    CompileError: _MACHINE_TROUBLE,
    StoreError: _MACHINE_TROUBLE,
    TooManyVariants: Rule(
        60,
        tries=3,
        label="too many variants",
        advice="Keep that value steady, or raise max_variants.",
    ),
    # The module is in a state that no graph can stand for, such as training mode or with a hook.
    Unsupported: Rule(
        60,
        tries=3,
        label="unsupported state",
        advice="Undo that for the calls that should be compiled.",
    ),
    Opaque: Rule(
        60,
        tries=3,
        try_parts=True,
        label="unsupported state",
        advice="Nothing, if you need that. Without it, this would be one graph.",
    ),
    Regional: Rule(0, try_parts=True, label="regional", advice="Leave it out to get one graph."),
    # A build showed that the module can't be one graph.
    ModelFault: Rule(
        math.inf,
        try_parts=True,
        shared=True,
        label="model fault",
        advice="Change that code to get one graph. retry=True tries again as it is.",
    ),
    Disagreement: Rule(
        math.inf,
        try_parts=True,
        shared=True,
        label="disagreement",
        advice="Try another version of torch, and report it with the file that is named.",
    ),
}

# Sizes and numbers may differ in every request, and each leaves a row.
_MAX_SIGNATURES, _MAX_ROWS_OF_A_SIGNATURE = 4096, 64


def rule_for(reason: WarmpipeError) -> Rule:
    return next(RULES[cls] for cls in type(reason).__mro__ if cls in RULES)


@dataclass(eq=False)
class _Row:
    outcome: Refused | InParts
    until: float = math.inf
    numbers: tuple[float, ...] | None = None
    """The run-time numbers of the calls that it applies to. `None` stands for any."""
    graph: Ready | None = None
    """The loaded graph that failed to run, if that is the reason."""
    key: Key | None = None
    """For a failed build, the calls that its graph would have served."""
    made: float = field(default_factory=lambda: time.monotonic())


class Refusals:
    """The reasons that one attachment remembers. Reading takes no lock."""

    def __init__(self, store: Store, options: AttachOptions) -> None:
        self._store, self._options = store, options
        self._lock = forks.ChildSafeLock()
        self._rows: dict[Signature | None, tuple[_Row, ...]] = {}
        """Failed builds are under `None`, since their graphs may serve many signatures."""

    def find(self, call: Call, graph: Ready | None) -> Refused | InParts | None:
        """Why the call has no graph, or may not use the loaded one, if that is known."""
        for row in self._rows.get(call.signature, ()):
            outcome = row.outcome
            if row.graph is not graph or row.numbers not in (None, call.steady_numbers):
                continue
            entry = outcome.entry if isinstance(outcome, InParts) else None
            if call.meets(entry.manifest) if entry else self._lasts(row):
                return outcome
        return None

    def require_no_failed_build(self, call: Call) -> None:
        """Raises the error that an earlier build of this graph had, in any process."""
        for row in self._rows.get(None, ()):
            is_valid = isinstance(row.outcome.reason, ModelFault) or self._lasts(row)
            if is_valid and row.key and not differences(row.key, call.request):
                raise copy.copy(row.outcome.reason)
        for failure in self._store.failures(call.request):
            if differences(failure.key, call.request):
                continue
            if not (self._options.retry and self._options.builds):
                fault = ModelFault(explain.printable(failure.reason), try_blocks=failure.try_blocks)
                fault.conditions = failure.key.call.conditions
                raise fault
            self._store.forget(failure)

    def refuse(self, error: Exception) -> Refused:
        """Turns any error into a reason to run eagerly. It raises an interruption."""
        signals.raise_interruption(error)
        if isinstance(error, WarmpipeError):
            reason, cause = copy.copy(error), error.__cause__
        elif gpu_memory.is_lacking(error):
            reason, cause = OutOfMemory.of("checking its graph"), None
        else:
            reason, cause = CompileError(f"warmpipe failed on it: {summary(error)}"), error
        return Refused(reason, cause if self.must_raise() else None)

    def must_raise(self) -> bool:
        """Whether a refused call raises. Otherwise it runs eagerly."""
        if rehearsal := warmup.current():
            return not rehearsal.collects_problems and self._options.on_miss != "eager"
        return self._options.on_miss == "raise" or self._options.ahead_of_time

    def remember(self, identity: Identity, error: Exception) -> Refused:
        """Records a failed look-up or build."""
        refused, (signature, numbers) = self.refuse(error), identity
        rule = rule_for(reason := refused.reason)
        if isinstance(reason, BadCall):  # Other values may work, even in the same rehearsal.
            return refused
        row = _Row(Refused(reason), numbers=None if isinstance(reason, OutOfMemory) else numbers)
        earlier = {
            each.until
            for each in self._rows.get(signature, ())
            if (each.numbers, each.graph, rule_for(each.outcome.reason))
            == (row.numbers, None, rule)
        }
        if max(earlier, default=0) > row.made:  # Threads that fail together make one try.
            row.until = max(earlier)
        elif len(earlier) + 1 < rule.tries:
            row.until = row.made + rule.seconds
        self._add(signature, row)
        return refused

    def remember_build(self, job: Job, asked: Key, error: Exception) -> Refused:
        """Records a failed build, also for the other calls that its graph would have served."""
        refused = self.remember(job.identity, error)
        rule = rule_for(refused.reason)
        key = job.key or (asked if rule is _MACHINE_TROUBLE else None)
        if key and rule.seconds:
            self._add(None, _Row(Refused(refused.reason), time.monotonic() + rule.seconds, key=key))
        return refused

    def remember_failed_run(self, call: Call, graph: Ready, reason: WarmpipeError) -> None:
        until = time.monotonic() + rule_for(reason).seconds
        self._add(call.signature, _Row(Refused(reason), until, graph=graph))

    def remember_fault(self, key: Key, fault: ModelFault) -> None:
        """Records in the store too that no revision of the model can have this graph."""
        key = replace(key.with_revision(""), call=replace(key.call, conditions=fault.conditions))
        self._add(None, _Row(Refused(copy.copy(fault)), key=key))
        self._store.remember(Failure(key, str(fault), fault.try_blocks))

    def remember_parts(self, call: Call, reason: WarmpipeError, entry: Found) -> InParts:
        self._add(call.signature, _Row(outcome := InParts(reason, entry)))
        return outcome

    def entries(self) -> list[Found]:
        """The entries which say that a module is served in parts."""
        outcomes = (row.outcome for rows in list(self._rows.values()) for row in rows)
        return [each.entry for each in outcomes if isinstance(each, InParts) and each.entry]

    def _lasts(self, row: _Row) -> bool:
        """`warm` makes one new attempt at everything, and `on_miss="raise"` one in each call."""
        if rehearsal := warmup.current():
            return row.made >= rehearsal.started
        return self._options.on_miss != "raise" and time.monotonic() < row.until

    def _add(self, signature: Signature | None, row: _Row) -> None:
        with self._lock():
            if len(self._rows) >= _MAX_SIGNATURES:
                self._rows = {None: self._rows.get(None, ())}
            self._rows[signature] = (row, *self._rows.get(signature, ()))[:_MAX_ROWS_OF_A_SIGNATURE]
