"""The store of `attach`. It keeps to its size limit in a thread, so that no call waits for that."""

import atexit
from concurrent import futures

from warmpipe.keys.manifest import Manifest
from warmpipe.store.bounded import BoundedStore
from warmpipe.system import daemons, forks

EXIT_SECONDS = 30


class _Prunes:
    """The prunes that this process has under way. They run one at a time."""

    def __init__(self) -> None:
        self.turn = forks.ChildSafeLock()
        self.after_fork()
        forks.follow(self)

    def after_fork(self) -> None:
        self.unfinished: set[futures.Future[None]] = set()


_prunes = _Prunes()


class ServingStore(BoundedStore):
    def _keep_to_limit(self, newest: Manifest) -> None:
        keep_to_limit = super()._keep_to_limit

        def prune() -> None:
            for module in ("contents.usage", "upkeep.prune"):
                forks.imported(f"{__package__}.{module}")
            with _prunes.turn():
                keep_to_limit(newest)

        try:
            work = daemons.start(prune)
        except RuntimeError:  # No thread starts while the interpreter exits.
            return prune()
        _prunes.unfinished.add(work)
        work.add_done_callback(_prunes.unfinished.discard)


@atexit.register
def wait_for_prunes(timeout: float | None = EXIT_SECONDS) -> bool:
    """Returns false if they take over `timeout` seconds."""
    return not futures.wait([*_prunes.unfinished], timeout).not_done
