"""Reads and writes key files. Reading a public key needs no cryptography, so starts stay fast."""

import base64
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from warmpipe.errors import UsageError
from warmpipe.keys.encoding import sha256
from warmpipe.system import settings
from warmpipe.system.settings import PathLike

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

MAX_KEY_FILE_BYTES = 1 << 16

_PUBLIC_KEY = re.compile(
    r"-----BEGIN PUBLIC KEY-----(?P<pem>[^-]*)|^[ \t]*ssh-ed25519[ \t]+(?P<ssh>\S+)", re.MULTILINE
)
_PRIVATE_MARK = "PRIVATE KEY-----"
# An Ed25519 public key is a fixed header and 32 bytes: RFC 8410 for PEM, RFC 8709 for OpenSSH.
_HEADERS = (bytes.fromhex("302a300506032b6570032100"), b"\0\0\0\x0bssh-ed25519\0\0\0\x20")


def fingerprint(public_key: bytes) -> str:
    """A short name for messages. Trust compares whole keys."""
    return sha256(public_key)[:16]


def generate(file: PathLike) -> tuple[Path, bytes]:
    """Writes a new key pair, never overwriting a file. Returns the public key's path and bytes."""
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.generate()
    secret = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    public = key.public_key().public_bytes(
        forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo
    )
    secret_file = settings.path(file, "the key file")
    public_file = Path(f"{secret_file}.pub")
    created = []
    try:
        for path, data, mode in ((secret_file, secret, 0o600), (public_file, public, 0o644)):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
                created.append(path)
                stream.write(data)
    except OSError as error:
        for unfinished in created:
            unfinished.unlink()
        raise UsageError(f"can't create {path}: {error.strerror}. Choose another name.") from error
    return public_file, key.public_key().public_bytes_raw()


def read_public(file: PathLike) -> list[bytes]:
    """Every public key in the file, as 32 raw bytes. The keys' own text may stand for the file."""
    if _PUBLIC_KEY.search(str(file)) and _PRIVATE_MARK not in str(file):
        # A variable often has a backslash and an n for a line break.
        text, file = str(file).replace("\\n", "\n"), "the text of a trusted key"
    else:
        text = _read_text(file)
    if _PRIVATE_MARK in text:
        raise UsageError(
            f"{file} is a signing key, which must stay secret. Trust its public half, {file}.pub."
        )
    keys = [_raw_key(match["pem"] or match["ssh"] or "") for match in _PUBLIC_KEY.finditer(text)]
    if not keys or not all(keys):
        raise UsageError(
            f"{file} is not an Ed25519 public key in PEM or OpenSSH form. "
            "Give the .pub file that `cachectl keygen` wrote."
        )
    return keys


def read_own(file: PathLike | None) -> "Ed25519PrivateKey | None":
    """The key that signs what we publish: the given one, or else that of the setting, if any."""
    file = settings.text("SIGN_KEY") if file is None else file
    return None if file is None else read_private(file)


def read_private(file: PathLike) -> "Ed25519PrivateKey":
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    text = _read_text(file)
    if _PRIVATE_MARK not in text and _PUBLIC_KEY.search(text):
        raise UsageError(
            f"{file} is a public key, which can't sign. Give its secret half, without .pub."
        )
    load = forms.load_ssh_private_key if "OPENSSH" in text else forms.load_pem_private_key
    lines = "".join(f"{line.strip()}\n" for line in text.splitlines() if line.strip())
    try:
        key = load(lines.encode(), None)
    except (TypeError, ValueError, UnsupportedAlgorithm) as error:
        # Before version 45, cryptography has a `ValueError` for this in an OpenSSH key.
        if isinstance(error, TypeError) or "password-protected" in str(error):
            raise UsageError(f"{file} has a passphrase. Give a signing key without one.") from None
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise UsageError(
            f"{file} is not an Ed25519 signing key in PEM or OpenSSH form. "
            "Make one with `cachectl keygen FILE`."
        )
    return key


def _raw_key(encoded: str) -> bytes:
    """The 32 bytes of an Ed25519 key. For any other kind of key, the result is empty."""
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        return b""
    return data[-32:] if data[:-32] in _HEADERS else b""


def _read_text(file: PathLike) -> str:
    if "KEY-----" in str(file):
        # The usual message would print the secret.
        raise UsageError("a key was given in place of its file. Save it, and give the file's path.")
    try:
        with open(settings.path(file, "the key file"), "rb") as stream:
            data = stream.read(MAX_KEY_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read the key file {file}: {error.strerror}.") from error
    if len(data) > MAX_KEY_FILE_BYTES:
        raise UsageError(f"{file} is not a key file: it has over {MAX_KEY_FILE_BYTES} bytes.")
    # PowerShell's `>` writes UTF-16. Files joined with `cat` may each bring a byte order mark.
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"
    return "\n".join(data.decode(encoding, errors="replace").replace("\ufeff", "").splitlines())
