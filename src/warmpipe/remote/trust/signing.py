"""Signs entries, and decides which to trust. cache_schema/THREATS.md has the format."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec

from warmpipe.errors import UntrustedArtifact, UsageError
from warmpipe.keys.encoding import Strict, canonical
from warmpipe.keys.manifest import Manifest
from warmpipe.remote.addresses import Paths, paths_or_setting
from warmpipe.remote.trust import signing_keys
from warmpipe.system import settings

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

# Keeps a signature that the same key made for another purpose from counting here.
_CONTEXT = b"warmpipe entry signature v1\n"
_ADVICE = (
    "It holds native code. If you trust who built it, give their public key with "
    "`cachectl pull --trust-key FILE.pub`, trust_keys= or WARMPIPE_TRUST_KEYS. To accept it "
    "from anyone who can write there, use --trust-unsigned or WARMPIPE_TRUST_UNSIGNED=1."
)


class Signature(Strict, frozen=True):
    algorithm: Literal["ed25519"]
    public_key: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    signature: Annotated[bytes, msgspec.Meta(min_length=64, max_length=64)]


def sign(manifest: Manifest, key: "Ed25519PrivateKey") -> bytes:
    """Makes a signature file's contents. The same key and entry always give the same bytes."""
    return canonical(signature_of(_statement(manifest), key))


def signature_of(statement: bytes, key: "Ed25519PrivateKey") -> Signature:
    """Signs bytes. They must start with a line that says what kind of thing they describe."""
    return Signature("ed25519", key.public_key().public_bytes_raw(), key.sign(statement))


def verified(manifest: Manifest, files: Iterable[bytes]) -> dict[bytes, bytes]:
    """The signature files that are valid for this entry, by public key, trusted or not."""
    return valid_for(_statement(manifest), files)


def valid_for(statement: bytes, files: Iterable[bytes]) -> dict[bytes, bytes]:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    found = {}
    for data in files:
        try:
            claim = msgspec.json.decode(data, type=Signature)
            signer = Ed25519PublicKey.from_public_bytes(claim.public_key)
            signer.verify(claim.signature, statement)
        except (msgspec.DecodeError, ValueError, InvalidSignature):
            continue
        found[claim.public_key] = canonical(claim)
    return found


def refusal(signers: Collection[bytes], signatures: Sequence[bytes]) -> str:
    """Why an entry or a file of records is not trusted, as the end of a sentence."""
    if signers:
        names = ", ".join(map(signing_keys.fingerprint, signers))
        return f"is signed by no trusted key, only by {names}"
    return "does not match its signature" if signatures else "is not signed"


class Trust:
    """Decides whose entries may be stored and run. An argument of `None` comes from a setting."""

    def __init__(
        self, key_files: Paths, unsigned: bool | None, own: "Ed25519PrivateKey | None" = None
    ) -> None:
        if not isinstance(unsigned, bool | None):
            raise UsageError(f"trust_unsigned is {unsigned!r}. Pass True or False.")
        self.unsigned = settings.flag("TRUST_UNSIGNED") if unsigned is None else unsigned
        files = paths_or_setting(key_files, "TRUST_KEYS")
        self.keys = {key for file in files for key in signing_keys.read_public(file)}
        self.names_keys, self.own = bool(self.keys), own
        if own:
            self.keys.add(own.public_key().public_bytes_raw())

    def accepts(self, manifest: Manifest, signatures: Sequence[bytes]) -> bool:
        return self.unsigned or bool(self.keys & verified(manifest, signatures).keys())

    def admit(self, manifest: Manifest, signatures: Sequence[bytes], origin: str) -> list[bytes]:
        """Returns a trusted entry's valid signatures. Otherwise raises `UntrustedArtifact`."""
        signers = verified(manifest, signatures)
        if self.unsigned or self.keys & signers.keys():
            return list(signers.values())
        reason = refusal(signers, signatures)
        raise UntrustedArtifact(f"entry {manifest.id[:8]} from {origin} {reason}.\n{_ADVICE}")

    def signed(self, manifest: Manifest, signatures: Sequence[bytes]) -> dict[bytes, bytes]:
        """The signatures to publish an entry with, by public key: its valid ones, and our own."""
        found = verified(manifest, signatures)
        if self.own:
            found[self.own.public_key().public_bytes_raw()] = sign(manifest, self.own)
        return found


def _statement(manifest: Manifest) -> bytes:
    # The id is the digest of the key: `Manifest.decode` refuses any other.
    return _CONTEXT + canonical({"blobs": manifest.blobs, "id": manifest.id})
