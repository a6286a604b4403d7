"""Tells a remote which graphs this node serves, about once a day."""

import logging
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from warmpipe.errors import StoreError
from warmpipe.keys.encoding import sha256
from warmpipe.remote import addresses
from warmpipe.remote.addresses import Address
from warmpipe.remote.backends.schemes import connector
from warmpipe.remote.contract import Access
from warmpipe.store.contents import pins_and_uses
from warmpipe.store.contents.pins_and_uses import USES_EXIT_SECONDS, Use
from warmpipe.store.log import Log, log_for
from warmpipe.store.tree import Tree
from warmpipe.system import forks

EVERY_SECONDS = 20 * 3600  # Under a day, so that a daily job notes each of its runs.

_log = logging.getLogger("warmpipe")


def log_of_uses(address: Address, tree: Tree) -> Log:
    """The log for one remote. The cache notes when each graph was last sent, by any process."""

    def make() -> Log:
        # A first pause of a second lets the graphs of one call share a note.
        return Log(partial(_send, address, tree, {}), address.kind.pace(1), USES_EXIT_SECONDS)

    return log_for((address, tree.used), make)


def _send(address: Address, tree: Tree, sent: dict[str, float], uses: Counter[Use]) -> bool:
    """`sent` has this process's own times, in case the cache can't be written to."""
    marks = {sha256(f"{address} {use.graph}".encode(errors="surrogatepass")): use for use in uses}
    due = [mark for mark in marks if _is_due(tree, mark, sent.get(mark, 0))]
    if not due:
        return True
    try:
        timeout = addresses.timeout_seconds()
        with forks.delayed():
            remote = connector(address, Access(timeout, timeout, only_reads=True))()
            remote.note_use({name for mark in due for name in marks[mark]})
    except Exception as error:  # Most nodes may not write.
        _log.info("%s did not note this node's use: %s", address, error)
        return False
    for mark in due:
        sent[mark] = time.time()
        with suppress(StoreError), tree.access("write to"):
            pins_and_uses.touch(tree, mark)
    return True


def _is_due(tree: Tree, mark: str, last: float) -> bool:
    with suppress(OSError):
        last = max(last, pins_and_uses.last_use(tree, mark) or 0)
    return abs(time.time() - last) >= EVERY_SECONDS
