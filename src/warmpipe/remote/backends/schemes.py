"""Opens the right kind of remote for an address."""

from collections.abc import Callable
from functools import partial

from warmpipe.remote import client_settings
from warmpipe.remote.addresses import Address
from warmpipe.remote.contract import Access, Remote
from warmpipe.system import forks


def connector(address: Address, access: Access) -> Callable[[], Remote]:
    """Returns a function that opens the remote anew on each call."""
    client_settings.check(address)
    # The clients are slow to import, so only the one that is needed is.
    module, _, name = address.kind.opener.partition(":")
    return partial(getattr(forks.imported(f"{__package__}.{module}"), name), address, access)
