"""The choices that `attach` takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast, get_args

from warmpipe.errors import UsageError
from warmpipe.keys.ranges import Dynamic, parse_dynamic
from warmpipe.keys.recipe import Mode
from warmpipe.system import settings

OnMiss = Literal["compile", "eager", "raise", "background"]

DEFAULT_MAX_VARIANTS = 16
_MAX_REVISION_LENGTH = 256


@dataclass(frozen=True)
class AttachOptions:
    """How one attachment serves. docs/library.md describes those that `attach` takes."""

    on_miss: OnMiss = "compile"
    revision: str | None = None
    components: tuple[str, ...] | None = None
    share_revisions: bool = True
    mode: Mode = "default"
    dynamic: Dynamic = False
    regional: bool = False
    channels_last: bool = False
    max_variants: int = DEFAULT_MAX_VARIANTS
    retry: bool = False
    jobs: settings.Jobs = 1
    ahead_of_time: bool = False
    """Whether the aim is to fill the cache. Each graph must then be stored, and be as asked for."""
    only_fastest: bool = False
    """Whether to pass over a CPU graph that does not use oneDNN, and so build a faster one."""
    wait_for_others: bool = True
    """If false, a graph that another process is building is left to that process."""
    has_real_weights: bool = True
    """False under `--no-weights`."""

    @property
    def builds(self) -> bool:
        """Whether a miss leads to a build."""
        return self.on_miss in ("compile", "background")

    def __post_init__(self) -> None:
        parse_dynamic(self.dynamic)
        revision = self.revision
        if revision is not None and not (
            isinstance(revision, str) and 0 < len(revision) <= _MAX_REVISION_LENGTH
        ):
            raise UsageError(f"revision must be a text of 1 to {_MAX_REVISION_LENGTH} characters.")
        if not isinstance(self.max_variants, int) or self.max_variants < 1:
            raise UsageError(f"max_variants is {self.max_variants!r}. Set it to 1 or more.")


def component_names(components: Sequence[str] | None) -> tuple[str, ...] | None:
    if components is None:
        return None
    return (components,) if isinstance(components, str) else tuple(components)


def miss_policy(given: str | None) -> OnMiss:
    source = "WARMPIPE_ON_MISS" if given is None else "on_miss"
    policy = (settings.text("ON_MISS") or "compile").lower() if given is None else given
    if policy not in get_args(OnMiss):
        raise UsageError(f"{source} is {policy!r}. Choose from {', '.join(get_args(OnMiss))}.")
    return cast(OnMiss, policy)
