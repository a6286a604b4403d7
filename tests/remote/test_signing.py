import base64
import json
import stat
from pathlib import Path

import jsonschema
import pytest
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ed25519, x25519

from support.entries import make_entry
from warmpipe.errors import UsageError
from warmpipe.remote.trust import signing, signing_keys

SCHEMA = Path(__file__).parents[2] / "cache_schema/v1/signature.schema.json"


def test_a_signature_is_what_the_format_says(key):
    manifest, _ = make_entry()
    file = json.loads(signing.sign(manifest, signing_keys.read_private(key)))
    jsonschema.validate(file, json.loads(SCHEMA.read_text()))

    fields = json.loads(manifest.encode())
    covered = {"id": fields["id"], "blobs": fields["blobs"]}
    statement = "warmpipe entry signature v1\n" + json.dumps(
        covered, sort_keys=True, separators=(",", ":")
    )
    public_key = forms.load_pem_public_key(Path(f"{key}.pub").read_bytes())
    public_key.verify(base64.b64decode(file["signature"]), statement.encode())
    assert base64.b64decode(file["public_key"]) == public_key.public_bytes_raw()


def test_the_secret_half_is_private_and_never_overwritten(key, tmp_path):
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    secret = key.read_bytes()
    with pytest.raises(UsageError, match="exists"):
        signing_keys.generate(key)
    assert key.read_bytes() == secret

    (tmp_path / "half.pub").write_text("theirs")
    with pytest.raises(UsageError, match=r"half\.pub"):
        signing_keys.generate(tmp_path / "half")
    assert not (tmp_path / "half").exists()


@pytest.mark.parametrize("form", ["PKCS8", "OpenSSH"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.strip().encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: ("# The team's key\n\n  " + text.replace("\n", " \n  ")).encode(),
    ],
    ids=["plain", "no newline", "notepad", "powershell", "pasted"],
)
def test_keys_are_read_however_they_were_saved(form, save, tmp_path):
    pair = ed25519.Ed25519PrivateKey.generate()
    secret = pair.private_bytes(
        forms.Encoding.PEM, getattr(forms.PrivateFormat, form), forms.NoEncryption()
    )
    public = pair.public_key().public_bytes(
        *{
            "PKCS8": (forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo),
            "OpenSSH": (forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH),
        }[form]
    )
    (tmp_path / "key").write_bytes(save(secret.decode()))
    (tmp_path / "key.pub").write_bytes(save(public.decode()))
    assert (
        signing_keys.read_private(tmp_path / "key").private_bytes_raw() == pair.private_bytes_raw()
    )
    assert signing_keys.read_public(tmp_path / "key.pub") == [pair.public_key().public_bytes_raw()]


def test_one_file_may_hold_several_public_keys(key, other_key, tmp_path):
    files = [Path(f"{each}.pub") for each in (key, other_key)]
    (tmp_path / "all").write_bytes(b"".join(file.read_bytes() for file in files))
    assert signing_keys.read_public(tmp_path / "all") == [
        signing_keys.read_public(file)[0] for file in files
    ]


def test_the_wrong_half_is_named(key):
    with pytest.raises(UsageError, match="must stay secret"):
        signing_keys.read_public(key)
    with pytest.raises(UsageError, match="can't sign"):
        signing_keys.read_private(f"{key}.pub")


def test_a_key_given_in_place_of_its_file_is_not_printed(key):
    with pytest.raises(UsageError, match="in place of its file") as caught:
        signing_keys.read_private(key.read_text())
    assert key.read_text().splitlines()[1] not in str(caught.value)


def test_other_keys_and_files_are_refused(tmp_path):
    file = tmp_path / "key"
    other = x25519.X25519PrivateKey.generate()
    pem, pkcs8 = forms.Encoding.PEM, forms.PrivateFormat.PKCS8
    locked = ed25519.Ed25519PrivateKey.generate().private_bytes(
        pem, pkcs8, forms.BestAvailableEncryption(b"word")
    )
    other_public = other.public_key().public_bytes(pem, forms.PublicFormat.SubjectPublicKeyInfo)
    for read, data, message in [
        (signing_keys.read_private, locked, "passphrase"),
        (
            signing_keys.read_private,
            other.private_bytes(pem, pkcs8, forms.NoEncryption()),
            "not an Ed",
        ),
        (signing_keys.read_private, b"\xff\x00", "not an Ed25519"),
        (signing_keys.read_public, other_public, "not an Ed25519"),
        (signing_keys.read_public, b"", "not an Ed25519"),
        (signing_keys.read_public, bytes(signing_keys.MAX_KEY_FILE_BYTES + 1), "not a key file"),
    ]:
        file.write_bytes(data)
        with pytest.raises(UsageError, match=message):
            read(file)
