"""`attach`, and the handle that it returns."""

import weakref
from collections.abc import Sequence
from typing import Any, Self

from warmpipe import settings
from warmpipe.cache import Cache
from warmpipe.pipeline.options import DEFAULT_MAX_VARIANTS, OnMiss, Options, miss_policy
from warmpipe.pipeline.reporting import Stats
from warmpipe.pipeline.session import Session
from warmpipe.pipeline.warming import Rehearsal
from warmpipe.recipe import Mode, checked_mode
from warmpipe.settings import PathLike


class Attachment:
    """Made by `attach` and `load_pipe`. The target stays attached if this handle is dropped."""

    def __init__(self, target: object = None, session: Session | None = None) -> None:
        self._session = session
        # Holds the target only until its owner has called it. So `attach(make()).warm(...)` works,
        # and a handle that outlives a pipeline in service does not keep its memory.
        self._target = target
        if session:
            handle = weakref.ref(self)
            session.on_request = lambda: setattr(handle(), "_target", None) if handle() else None

    @property
    def stats(self) -> Stats:
        """The counters as they stand now."""
        return self._session.reporter.stats if self._session else Stats()

    def warm(self, *args: Any, **kwargs: Any) -> None:
        """Gets every graph of the call `target(*args, **kwargs)` ready, or raises."""
        if self._session:
            self._session.rehearse(Rehearsal(collects_problems=False), args, kwargs)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until background builds have ended. False if `timeout` seconds came first."""
        return self._session is None or self._session.provider.background.wait(timeout)

    def detach(self) -> None:
        """Leaves the target as it was found, and cancels background builds."""
        if self._session:
            self._session.close()
        self._target = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


def attach(
    target: Any,
    *,
    cache_dir: PathLike | None = None,
    revision: str | None = None,
    on_miss: OnMiss | None = None,
    components: Sequence[str] | None = None,
    share_revisions: bool = True,
    mode: Mode = "default",
    dynamic: bool = False,
    regional: bool = False,
    channels_last: bool = False,
    max_variants: int = DEFAULT_MAX_VARIANTS,
    retry: bool = False,
    remotes: Sequence[PathLike] | None = None,
    trust_keys: Sequence[PathLike] | None = None,
    trust_unsigned: bool | None = None,
    max_size: int | str | None = None,
    lock_timeout: float | None = None,
) -> Attachment:
    """Serves a diffusers pipeline, or one module, from cached compiled graphs.

    The target is used as before. docs/library.md describes each argument.
    """
    if settings.flag("DISABLE"):
        return Attachment()
    options = Options(
        on_miss=miss_policy(on_miss),
        revision=revision,
        components=component_names(components),
        share_revisions=share_revisions,
        mode=checked_mode(mode),
        dynamic=dynamic,
        regional=regional,
        channels_last=channels_last,
        max_variants=max_variants,
        retry=retry,
    )
    cache = Cache(
        cache_dir,
        max_size=max_size,
        lock_timeout=lock_timeout,
        remotes=remotes,
        trust_keys=trust_keys,
        trust_unsigned=trust_unsigned,
    )
    return Attachment(target, Session(target, cache._resolver(), options))


def component_names(components: Sequence[str] | None) -> tuple[str, ...] | None:
    if components is None:
        return None
    return (components,) if isinstance(components, str) else tuple(components)
