"""The reasons why a call gets no graph. `serving/misses/refusals.py` has a rule for each."""

from typing import Self

from warmpipe.errors import CompileError
from warmpipe.keys.conditions import Expression


class Unsupported(CompileError):
    """The module or the call is in a state that no graph supports, such as training mode."""


class Opaque(Unsupported):
    """Something in the module, such as a hook, can't be described. Its parts may be fine."""


class Watched(Unsupported):
    """A mode of torch expects to see each operation, such as one that counts or replaces them."""


class ModelFault(CompileError):
    """The model can't be compiled on any machine, so the cache remembers it."""

    def __init__(self, reason: str, *, try_blocks: bool = False) -> None:
        super().__init__(reason)
        self.try_blocks = try_blocks
        """Whether another way of exporting may work. Failure files store it under this name."""
        self.conditions: list[Expression] = []
        """The conditions on the run-time numbers under which the call takes the failing path."""


class Unrepeatable(ModelFault):
    """The model communicates with other ranks in a way that a graph can't repeat."""


class HalfDone(RuntimeError):
    """A call failed after it had written state or talked to other ranks, so it can't be redone."""


class Disagreement(CompileError):
    """The compiled output is not the eager one."""


class TooManyVariants(CompileError):
    """A component has had as many builds as `max_variants` allows."""


class OutOfMemory(CompileError):
    """Memory ran out, or would have. That says nothing of the model, and may pass."""

    @classmethod
    def of(cls, work: str) -> Self:
        return cls(
            f"{work} ran out of memory. Free some, or use `cachectl build` where there is more"
        )


class RunFailure(CompileError):
    """A graph raised an error while it ran."""


class BadMoment(CompileError):
    """This call can't be used to build or check a graph, but the next one may be."""


class BadCall(BadMoment):
    """Eager code fails on this call too. Its error is this one's `__cause__`."""


class ChangedMeanwhile(BadMoment):
    """The weights or a setting changed during a comparison, which then shows nothing."""


class DynamicFault(BadMoment):
    """The build of a dynamic graph failed. That of an exact graph may work."""


class RangeNotCovered(BadMoment):
    """No single graph serves all the sizes that were asked for. One for fewer sizes may exist."""


def summary(error: BaseException) -> str:
    """Another library's error, in one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
