"""What passes between a process and its compiler child: one line of JSON each way."""

from typing import Literal

from warmpipe.conditions import Expression
from warmpipe.recipe import RecipeKey
from warmpipe.records import Record

PROGRAM_FILE = "program.pt2"
PACKAGE_FILE = "package.pt2"


class Job(Record, frozen=True):
    device: str
    cpu_level: str
    recipe: RecipeKey
    switches: dict[str, str]
    tensors: list[str]
    dynamic: bool


class Reply(Record, frozen=True):
    conditions: list[Expression] = []  # noqa: RUF012
    """What the compiler assumed about dynamic sizes."""
    capturable: bool = False
    fault: Literal["model", "machine", "disk"] | None = None
    reason: str = ""
