"""`attach`, and the handle that it returns."""

import sys
import time
import weakref
from collections.abc import Sequence
from typing import Any, Literal, Self

from warmpipe.keys.ranges import Dynamic
from warmpipe.keys.recipe import Mode, checked_mode
from warmpipe.lookup import Caches
from warmpipe.serving.calls.report import ComponentReport
from warmpipe.serving.options import (
    DEFAULT_MAX_VARIANTS,
    AttachOptions,
    OnMiss,
    component_names,
    miss_policy,
)
from warmpipe.serving.stats import AttachmentStats
from warmpipe.serving.target import AttachedTarget
from warmpipe.store import BoundedStore
from warmpipe.system import settings
from warmpipe.system.settings import Jobs, PathLike


class Attachment:
    """The handle that `attach` and `load_pipe` return. Dropping it detaches nothing."""

    def __init__(self, target: object = None, attached: AttachedTarget | None = None) -> None:
        self._attached = attached
        # The handle holds the target only until it is first called or warmed. So `attach(make())`
        # works, and a handle that outlives its pipeline does not keep the pipeline's memory.
        self._target = target
        if attached:
            handle = weakref.ref(self)
            attached.on_request = lambda: setattr(handle(), "_target", None) if handle() else None

    @property
    def stats(self) -> AttachmentStats:
        """The counters as they stand now."""
        return self._attached.resolver.reporter.stats if self._attached else AttachmentStats()

    def report(self) -> list[ComponentReport]:
        """For each component's last call: what was compiled, what wasn't, why, and what to do."""
        return self._attached.report() if self._attached else []

    def warm(self, *args: Any, **kwargs: Any) -> None:
        """Gets every graph of the call `target(*args, **kwargs)` ready, or raises."""
        if self._attached:
            self._attached.warm(args, kwargs)
            if sys.getrefcount(self._target) > 2:  # It has another owner.
                self._target = None

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for background builds, write-back and pruning. False if `timeout` came first."""
        if self._attached is None:
            return True
        resolver, started = self._attached.resolver, time.monotonic()
        if not resolver.builder.scheduler.wait(timeout):
            return False
        left = None if timeout is None else timeout - (time.monotonic() - started)
        return resolver.caches.wait(left)

    def detach(self) -> None:
        """Leaves the target as it was found, and cancels background builds."""
        if self._attached:
            self._attached.close()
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
    dynamic: Dynamic = False,
    regional: bool = False,
    channels_last: bool = False,
    max_variants: int = DEFAULT_MAX_VARIANTS,
    retry: bool = False,
    remotes: Sequence[PathLike] | None = None,
    trust_keys: Sequence[PathLike] | None = None,
    trust_unsigned: bool | None = None,
    write_back: PathLike | Literal[False] | None = None,
    sign_key: PathLike | None = None,
    max_size: int | str | None = None,
    lock_timeout: float | None = None,
    jobs: Jobs | None = None,
) -> Attachment:
    """Serves a diffusers pipeline, or one module, from cached compiled graphs.

    The target is used as before. docs/library.md describes each argument.
    """
    if settings.flag("DISABLE"):
        return Attachment()
    options = AttachOptions(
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
        jobs=settings.jobs(jobs, default=1),
    )
    timeout = settings.checked_lock_timeout(lock_timeout)
    caches = Caches.open(
        BoundedStore.open(cache_dir, max_size),
        timeout,
        remotes=remotes,
        trust_keys=trust_keys,
        trust_unsigned=trust_unsigned,
        write_back=write_back,
        sign_key=sign_key,
    )
    return Attachment(target, AttachedTarget(target, caches, options))
