"""The ways in which a call can't be compiled, which callers treat differently."""

from typing import Self

from warmpipe.errors import CompileError
from warmpipe.keys.conditions import Expression


class Unsupported(CompileError):
    """The module or the call is in a state that no graph can stand for. Found without tracing."""


class Opaque(Unsupported):
    """Something in the module or its arguments can't be described. Its parts may be free of it."""


class ModelFault(CompileError):
    """The model can't be compiled on any machine, so the cache remembers it."""

    def __init__(self, reason: str, *, try_blocks: bool = False) -> None:
        super().__init__(reason)
        self.try_blocks = try_blocks
        self.conditions: list[Expression] = []
        """What the run-time numbers must be for the call to take the path that failed."""


class Disagreement(CompileError):
    """The compiled output is not the eager one."""


class TooManyVariants(CompileError):
    """A component has had its share of builds."""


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
    """The trouble lies with this one call, and says nothing of the next. It is not remembered."""


class BadCall(BadMoment):
    """Eager code fails on this call, with the error that is the cause of this one."""


class WeightsChanged(BadMoment):
    """Another thread wrote to the weights during a comparison, which then shows nothing."""


class DynamicFault(BadMoment):
    """No dynamic graph came of the call. An exact one may."""


class RangeNotCovered(BadMoment):
    """No one graph serves all the sizes that were asked for. One for fewer may."""


def summary(error: BaseException) -> str:
    """Another library's error, in one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
