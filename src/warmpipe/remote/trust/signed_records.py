"""Signs files of records, and decides which to trust. cache_schema/THREATS.md has the format."""

from typing import TYPE_CHECKING, Any

import msgspec

from warmpipe.errors import UntrustedArtifact
from warmpipe.keys.encoding import canonical
from warmpipe.remote.trust import signing

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

# Not the context of entries, so that neither kind of signature can stand for the other.
_CONTEXT = b"warmpipe records signature v1\n"
_FIELD = "signature"


def encode(name: str, contents: object, key: "Ed25519PrivateKey | None") -> bytes:
    """The bytes of the file of that name. They include a signature if there is a key."""
    fields = msgspec.to_builtins(contents)
    if key:
        fields[_FIELD] = signing.signature_of(_statement(name, fields), key)
    return canonical(fields)


def admit(name: str, data: bytes, trust: signing.Trust) -> bytes:
    """Returns what a trusted file says. Otherwise raises an error that ends "the file ..."."""
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
        signatures = [canonical(fields.pop(_FIELD))] if _FIELD in fields else []
        signers = signing.valid_for(_statement(name, fields), signatures)
    except (ValueError, RecursionError):
        raise UntrustedArtifact("is damaged") from None
    # Even `unsigned` takes no false signature: a copy under another name would count twice.
    is_false = signatures and not signers
    if is_false or not (trust.unsigned or trust.keys & signers.keys()):
        raise UntrustedArtifact(signing.refusal(signers, signatures))
    return canonical(fields)


def _statement(name: str, fields: dict[str, Any]) -> bytes:
    return _CONTEXT + canonical({"contents": fields, "name": name})
