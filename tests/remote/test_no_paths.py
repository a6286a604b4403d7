"""Nothing that warmpipe publishes has a path of the machine that it comes from."""

import base64
import contextlib
import gzip
import io
import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

import warmpipe
from support import models, scripts
from support.sites import FolderSite, HubSite
from warmpipe.keys import parts_entry

MARKER = "unreleased"


def layers(data):
    """The bytes, and all that is packed or encoded in them."""
    yield data
    if data.startswith(b"\x1f\x8b"):
        yield from layers(gzip.decompress(data))
    elif data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from layers(archive.read(name))
    for text in re.findall(rb'"([A-Za-z0-9+/]{16,}={0,2})"', data):
        with contextlib.suppress(ValueError):
            yield base64.b64decode(text)


@pytest.mark.compiles
@pytest.mark.parametrize("headers", ["shared", pytest.param("its own", marks=pytest.mark.wide)])
def test_a_marker_in_every_folder_of_a_node_is_never_published(headers, key, hub, tmp_path):
    private = {
        name: tmp_path / f"{MARKER}-{name}" for name in ("program", "work", "cache", "tmp", "home")
    }
    for folder in private.values():
        folder.mkdir()
    models.ddpm().save_pretrained(private["work"] / MARKER / "ddpm")
    program = shutil.copy(scripts.TESTS / "support/private_app.py", private["program"])
    written_back, saved = FolderSite(tmp_path / "share"), FolderSite(tmp_path / "saved")
    environment = scripts.environment(
        HOME=private["home"],
        TMPDIR=private["tmp"],
        WARMPIPE_CACHE_DIR=private["cache"],
        WARMPIPE_WRITE_BACK=written_back.root,
        WARMPIPE_SIGN_KEY=key,
    )
    if headers == "its own":  # They are then precompiled in the temporary folder.
        del environment["WARMPIPE_PREBUILT_DIR"]
    command = [sys.executable, program, f"{MARKER}/ddpm", saved.root]
    subprocess.run(command, cwd=private["work"], env=environment, check=True, timeout=900)
    cache, pushed = warmpipe.Cache(private["cache"]), FolderSite(tmp_path / "pushed")
    for site in pushed, HubSite(hub):
        cache.push(site.address, sign_key=key)

    leaks = []
    for site in written_back, saved, pushed, HubSite(hub):
        files = site.all_files()
        manifests = [json.loads(files[name]) for name in files if name.startswith("v1/entries/")]
        components = [each["key"]["model"]["component"] for each in manifests]
        assert sorted(each.endswith(parts_entry.SUFFIX) for each in components) == [False, True]
        for name, data in files.items():
            if any(MARKER.encode() in layer for layer in [name.encode(), *layers(data)]):
                leaks.append((site.address, name, data[:1000]))
    assert leaks == []
    assert any(b"RuntimeError: (a text with a path" in data for data in files.values())
    assert "README.md" in files
    assert any(name.startswith("v1/shortlists/") for name in files)

    plan = scripts.cachectl("plan", "--remote", written_back.address, "--trust-key", f"{key}.pub")
    assert tomllib.loads(plan.stdout)["folders"] == {"ddpm": "./ddpm"}
    assert "Point each of these at your copy." in plan.stdout
    assert "Planned 3 of 3 recorded calls" in plan.stderr
    local = scripts.cachectl("plan", "--cache-dir", private["cache"])
    assert f'ddpm = "{private["work"]}/{MARKER}/ddpm"' in local.stdout


@pytest.mark.parametrize(
    ("reason", "kept"),
    [
        ("it fails: OSError: can't read /home/me/my model/a.pt", "it fails: OSError: "),
        ("it fails: OSError: no file: 'Acme Corp/a.pt' here", "it fails: OSError: no file: "),
        ("it reads clients/acme", "it reads "),
        ("~/acme", ""),
    ],
)
def test_a_reason_ends_before_its_first_path(reason, kept):
    blobs = parts_entry.blobs_for(reason, b"")
    assert parts_entry.reason_in(blobs) == f"{kept}(a text with a path is left out)"
