"""Opens the right kind of remote for an address."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from warmpipe.remote import client_settings
from warmpipe.remote.addresses import Address, BucketAddress, CloudAddress
from warmpipe.remote.contract import Access, Remote
from warmpipe.system import forks

_CLOUDS = {"s3": "s3", "gs": "gcs", "az": "azure"}


def connector(address: Address, access: Access) -> Callable[[], Remote]:
    """Returns a function that opens the remote anew on each call."""
    client_settings.check(address)
    # The clients are slow to import, so their modules are only named here.
    if isinstance(address, CloudAddress):
        module, name = _CLOUDS[address.scheme], "open_remote"
    elif isinstance(address, BucketAddress):
        module, name = "hub_bucket", "BucketRemote"
    elif isinstance(address, Path):
        module, name = "folder", "FolderRemote"
    else:
        module, name = "hub", "HubRemote"
    return partial(getattr(forks.imported(f"{__package__}.{module}"), name), address, access)
