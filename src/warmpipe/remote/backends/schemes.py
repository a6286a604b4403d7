"""Opens the right kind of remote for an address."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from warmpipe.remote.addresses import Address, BucketAddress, CloudAddress, HubAddress
from warmpipe.remote.contract import Access, Remote
from warmpipe.system import forks

# The module and class for each kind of address. The clients are slow to import, so they are named.
_BACKENDS = {
    Path: ("folder", "FolderRemote"),
    HubAddress: ("hub", "HubRemote"),
    BucketAddress: ("hub_bucket", "BucketRemote"),
    CloudAddress: ("cloud", "CloudRemote"),
}


def connector(address: Address, access: Access) -> Callable[[], Remote]:
    """Returns a function that opens the remote anew on each call."""
    module, name = next(row for kind, row in _BACKENDS.items() if isinstance(address, kind))
    backend = getattr(forks.imported(f"{__package__}.{module}"), name)
    return partial(backend, address, access)
