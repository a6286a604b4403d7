"""Checks the remotes and keys that the settings name, as `attach` would use them."""

from collections.abc import Iterator

from warmpipe.errors import RemoteError, WarmpipeError
from warmpipe.remote import addresses, client_settings, remote_paths
from warmpipe.remote.backends.schemes import connector
from warmpipe.remote.contract import Access
from warmpipe.remote.sync.write_back import WriteBack
from warmpipe.remote.trust.signing import Trust
from warmpipe.store.doctor import Check, Finding
from warmpipe.system import settings


def examine_remotes() -> Iterator[Check]:
    """A check for each remote. It writes nothing, so it can't tell whether a push would work."""
    written = settings.text("WRITE_BACK")
    for remote in dict.fromkeys([*settings.items("REMOTES"), *filter(None, [written])]):
        try:
            yield Check("remote", *_remote(remote, written))
        except WarmpipeError as error:
            yield Check("remote", "error", str(error))


def _remote(remote: str, written: str | None) -> Finding:
    address, timeout = addresses.parse_address(remote), addresses.timeout_seconds()
    client_settings.check(address)
    trust = Trust(None, None, WriteBack(written, None, None).key if written else None)
    if not (trust.keys or trust.unsigned):
        return "error", f"no entry of {address} would be trusted. Set WARMPIPE_TRUST_KEYS."
    try:
        connector(address, Access(timeout, timeout, remote == written))().files(remote_paths.PINS)
    except RemoteError as error:
        return "warning", str(error)
    return "ok", f"{address} answers"
