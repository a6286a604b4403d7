"""The table of the kinds of remote."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from warmpipe.remote.addresses import Address, BucketAddress, CloudAddress, HubAddress
from warmpipe.remote.contract import Access, Remote
from warmpipe.system import forks

# By the class of the address. Imported when first used: the clients are slow to import.
_BACKENDS = {
    Path: ("folder", "FolderRemote"),
    HubAddress: ("hub", "HubRemote"),
    BucketAddress: ("hub_bucket", "BucketRemote"),
    CloudAddress: ("cloud", "CloudRemote"),
}


def connector(address: Address, access: Access) -> Callable[[], Remote]:
    """A function that opens the remote as it is then. For a push, the first write may create it."""
    module, name = next(row for kind, row in _BACKENDS.items() if isinstance(address, kind))
    backend = getattr(forks.imported(f"{__package__}.{module}"), name)
    return partial(backend, address, access)
