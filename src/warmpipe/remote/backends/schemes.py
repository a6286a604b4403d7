"""The table of the kinds of remote."""

import importlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from warmpipe.remote.addresses import Address, HubAddress
from warmpipe.remote.backends.contract import Remote

# By the class of the address. Imported when first used: the Hub's client is slow to import.
_BACKENDS = {Path: ("folder", "FolderRemote"), HubAddress: ("hub", "HubRemote")}


def connector(
    address: Address, timeout: float, *, push: bool = False, public: bool = False
) -> Callable[[], Remote]:
    """A function that opens the remote as it is then. For a push, the first `add` may create it."""
    module, name = next(row for kind, row in _BACKENDS.items() if isinstance(address, kind))
    backend = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return partial(backend, address, timeout, push=push, public=public)
