"""What passes between a process and its compiler child: one line of JSON each way."""

from typing import Literal

from warmpipe.keys.conditions import Expression
from warmpipe.keys.encoding import Strict
from warmpipe.keys.recipe import RecipeKey

PROGRAM_FILE = "program.pt2"
PACKAGE_FILE = "package.pt2"


class CompileJob(Strict, frozen=True):
    device: str
    cpu_level: str
    recipe: RecipeKey
    switches: dict[str, str]
    tensors: list[str]
    dynamic: bool
    share_blocks: bool
    is_beside_requests: bool = False
    """Whether the device is serving, which would disturb the timings of kernels."""
    leave_free: int = 0
    """The bytes of a GPU that the compiler must not take."""


class CompileReply(Strict, frozen=True):
    conditions: list[Expression] = []  # noqa: RUF012
    """What the compiler assumed about dynamic sizes."""
    capturable: bool = False
    blocks_spared: int = 0
    """How many blocks call the code of an equal one."""
    fault: Literal["model", "machine", "disk", "memory"] | None = None
    reason: str = ""
