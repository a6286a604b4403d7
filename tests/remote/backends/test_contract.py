"""What holds for every kind of remote."""

import io
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from support.entries import CPU, make_entry, make_key
from support.fleet import fetch, reading
from support.sites import list_remote, only
from warmpipe import Cache
from warmpipe.errors import CacheMiss, CorruptArtifact, RemoteError, UntrustedArtifact
from warmpipe.keys import package
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import remote_paths
from warmpipe.remote.reading import shortlists
from warmpipe.remote.sync.commands import pull, push
from warmpipe.store import Store


def add(store, **fields):
    return store.publish(*make_entry(**fields))


def ids(entries):
    return {entry.id for entry in entries}


def test_a_pull_gives_back_what_was_pushed(site, builder, node, key):
    entries = [add(builder), add(builder, revision="r2"), add(builder, component="vae.decoder")]
    pushed = push(builder, site.address, sign_key=key)
    steps = []
    pulled = pull(
        node, site.address, trust_keys=f"{key}.pub", progress=lambda *at: steps.append(at)
    )

    assert ids(pushed.transferred) == ids(pulled.transferred) == ids(entries)
    assert ids(list_remote(site.address)) == ids(entries)
    blob_bytes = sum(len(data) for name, data in site.files.items() if "/blobs/" in name)
    assert pushed.size_bytes == pulled.size_bytes == blob_bytes
    assert steps == [(0, 3), (1, 3), (2, 3), (3, 3)]
    for manifest in entries:
        assert node.at(manifest.key) == manifest
        assert node.read(manifest) == builder.read(manifest)


def test_a_second_push_or_pull_moves_nothing(site, builder, node, key):
    manifest = add(builder)
    for _ in range(2):
        before = site.files
        pushed = push(builder, site.address, sign_key=key)
        pulled = pull(node, site.address, trust_keys=[f"{key}.pub"])
    assert site.files == before
    for report in (pushed, pulled):
        assert (report.transferred, report.signed, report.size_bytes) == ([], [], 0)
        assert ids(report.unchanged) == {manifest.id}


def test_only_entries_blobs_and_signatures_are_sent(site, builder, key):
    manifest = add(builder)
    push(builder, site.address, sign_key=key)
    sent = site.files
    [signature] = filter(remote_paths.is_signature, sent)
    assert str(key.parent).encode() not in sent.pop(signature)
    blobs = {remote_paths.blob(ref): builder.read_blob(ref) for ref in manifest.blobs.values()}
    assert sent == {remote_paths.manifest(manifest.key): manifest.encode(), **blobs}


def test_dry_runs_report_and_write_nothing(site, builder, node):
    add(builder)
    planned = push(builder, site.address, dry_run=True)
    assert site.all_files() == {}
    done = push(builder, site.address)
    assert (planned.transferred, planned.size_bytes) == (done.transferred, done.size_bytes)

    before = site.all_files()
    planned = pull(node, site.address, trust_unsigned=True, dry_run=True)
    assert site.all_files() == before
    assert (planned.transferred, planned.size_bytes) == (done.transferred, done.size_bytes)
    assert not node.root.exists()


@only("folder", "hub")
def test_a_remote_that_does_not_exist_is_an_error(site):
    with pytest.raises(RemoteError, match="there is no"):
        list_remote(site.address)


def test_push_takes_ids_and_filters(site, builder):
    first, half = add(builder), add(builder, dtype="float16")
    add(builder, revision="r2")
    with pytest.raises(CacheMiss, match="no entry"):
        push(builder, site.address, [first.id, "nothing"])
    assert site.files == {}
    push(builder, site.address, [first.id[:10], first.id])
    push(builder, site.address, filters=["dtype=float16"])
    assert ids(list_remote(site.address)) == {first.id, half.id}


def test_pull_takes_a_model_a_filter_or_a_machine(site, builder, tmp_path):
    plain, older = add(builder), add(builder, libc="glibc 2.31")
    big = add(builder, model="acme/big", revision="r2")
    newer, gpu = add(builder, cpu_level="x86-64-v4"), add(builder, device="cuda")
    push(builder, site.address)
    for name, value, expected in [
        ("model", "acme/big", [big]),
        ("filters", ["device=cpu", "revision=r1"], [plain, older, newer]),
        ("machine", [CPU, replace(CPU, device="cuda")], [plain, older, big, gpu]),
    ]:
        store = Store(tmp_path / name)
        pull(store, site.address, trust_unsigned=True, **{name: value})
        assert ids(store.scan("")) == ids(expected)


def test_the_first_build_of_a_key_stays(site, builder, node, key):
    first, second = add(builder, payload=b"one"), add(node, payload=b"two")
    push(builder, site.address, sign_key=key)
    before = site.files
    assert ids(push(node, site.address, sign_key=key).different) == {first.id}
    assert site.files == before
    assert ids(pull(node, site.address, trust_unsigned=True).different) == {first.id}
    assert node.at(first.key) == second


def test_nodes_push_at_once(site, tmp_path, node, key):
    stores = [Store(tmp_path / f"builder{number}") for number in range(4)]
    for number, store in enumerate(stores):
        add(store, payload=bytes([number]))
        add(store, component=f"own{number}")
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda store: push(store, site.address, sign_key=key), stores))
    if not site.address.startswith("hf://buckets"):  # There the last of them may win.
        assert sorted(len(report.different) for report in reports) == [0, 1, 1, 1]
    assert len(pull(node, site.address, trust_keys=f"{key}.pub").transferred) == 5


@pytest.mark.parametrize("case", ["unsigned", "other key", "swapped code", "borrowed", "garbage"])
def test_untrusted_entries_are_refused(case, site, builder, node, key, other_key):
    manifest = add(builder)
    signer = {"unsigned": None, "other key": other_key}.get(case, key)
    push(builder, site.address, sign_key=signer)
    signatures = {
        name: data for name, data in site.files.items() if remote_paths.is_signature(name)
    }
    if case == "garbage":
        site.change(dict.fromkeys(signatures, b"\xff" * 100_000))
    elif case in ("swapped code", "borrowed"):
        fields = {"payload": b"evil"} if case == "swapped code" else {"revision": "r2"}
        forged, blobs = make_entry(**fields)
        site.change({remote_paths.manifest(manifest.key): None})
        site.change({remote_paths.blob(ref): blobs[role] for role, ref in forged.blobs.items()})
        site.change({remote_paths.signature(forged, data): data for data in signatures.values()})
        site.change({remote_paths.manifest(forged.key): forged.encode()})
    site.change(dict.fromkeys(shortlists.naming(manifest)))  # They offer what was signed.
    reason = {"unsigned": "is not signed", "other key": "no trusted key"}.get(case, "not match")

    with pytest.raises(UntrustedArtifact, match=f"(?s){reason}.*--trust-key.*--trust-unsigned"):
        pull(node, site.address, trust_keys=[f"{key}.pub"])
    assert not node.root.exists()
    remotes = reading(site.address, trust_keys=[f"{key}.pub"])
    found, problems = fetch(remotes)
    assert found is None
    assert [type(problem) for problem in problems] == [UntrustedArtifact]
    assert len(pull(node, site.address, trust_unsigned=True).transferred) == 1


def test_a_push_signs_an_entry_that_is_there(site, builder, node, tmp_path, key, other_key):
    manifest = add(builder)
    push(builder, site.address)
    pull(node, site.address, trust_unsigned=True)
    # The same blobs under a manifest of its own, as a node that adopted the graph has them.
    signer = Store(tmp_path / "signer")
    add(signer, model="acme/renamed")
    for each in (key, other_key):
        assert ids(push(signer, site.address, sign_key=each).signed) == {manifest.id}
    assert list_remote(site.address) == [manifest]
    assert ids(pull(node, site.address).signed) == {manifest.id}
    assert len(node.signatures(manifest)) == 2


def test_a_mirror_carries_signatures(site, builder, node, tmp_path, key):
    manifest = add(builder)
    push(builder, tmp_path / "origin", sign_key=key)
    mirror = Store(tmp_path / "mirror")
    pull(mirror, tmp_path / "origin", trust_unsigned=True)
    push(mirror, site.address)
    pull(node, site.address, trust_keys=f"{key}.pub")
    assert node.at(manifest.key) == manifest


@pytest.mark.parametrize(
    ("target", "damage", "reason"),
    [
        ("blob", lambda data: data[::-1], "hash to"),
        ("blob", lambda data: data[:-1], "bytes, not"),
        pytest.param("blob", lambda data: data + b"x", "more than", marks=pytest.mark.wide),
        ("blob", lambda data: None, "missing"),
        ("manifest", lambda data: data.replace(b'"r1"', b'"r9"'), "not the digest of its key"),
        ("manifest", lambda data: make_entry(revision="r9")[0].encode(), "not where its key"),
        ("manifest", lambda data: data[:50], "malformed"),
        pytest.param("manifest", lambda d: d + b" " * 2**20, "more than", marks=pytest.mark.wide),
    ],
)
def test_damage_is_refused_and_a_push_mends_it(target, damage, reason, site, builder, node, key):
    manifest = add(builder)
    push(builder, site.address, sign_key=key)
    blob = remote_paths.blob(manifest.blobs["package"])
    path = blob if target == "blob" else remote_paths.manifest(manifest.key)
    site.change({path: damage(site.files[path])})

    with pytest.raises(CorruptArtifact, match=f"{path}: .*{reason}"):
        pull(node, site.address, trust_keys=f"{key}.pub")
    assert not node.root.exists()

    if reason == "hash to":  # A listing can't show this one.
        assert Cache(builder.root).verify(remote=site.address, repair=True).ok
    else:
        assert ids(push(builder, site.address).transferred) == {manifest.id}
    assert ids(pull(node, site.address, trust_keys=f"{key}.pub").transferred) == {manifest.id}


def claims_to_be_huge():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("graph.so", bytes(1000))
    data = bytearray(buffer.getvalue())
    struct.pack_into("<I", data, data.index(b"PK\x01\x02") + 24, package.MAX_UNPACKED_BYTES + 1)
    return bytes(data)


@pytest.mark.parametrize(
    ("archive", "reason"),
    [(package.pack({"../../evil.so": b"x"}), "unsafe path"), (claims_to_be_huge(), "unpacks to")],
    ids=["escapes", "huge"],
)
def test_an_unsafe_archive_is_refused_even_if_signed(archive, reason, site, builder, node, key):
    blobs = {**make_entry()[1], "package": archive}
    builder.publish(Manifest.create(make_key(), blobs, model="m", build_seconds=1), blobs)
    push(builder, site.address, sign_key=key)
    with pytest.raises(CorruptArtifact, match=reason):
        pull(node, site.address, trust_keys=f"{key}.pub")
    assert not node.root.exists()


def test_one_bad_entry_holds_no_other_back(site, builder, node, key):
    good = [add(builder, revision=f"r{number}") for number in range(3)]
    push(builder, site.address, sign_key=key)
    add(builder, dtype="float16")
    push(builder, site.address, trust_unsigned=True)
    with pytest.raises(UntrustedArtifact, match=r"refused: 1\. Transferred: 3"):
        pull(node, site.address, trust_keys=f"{key}.pub")
    assert ids(node.scan("")) == ids(good)


def test_local_damage_is_not_pushed_and_a_pull_mends_it(site, builder, node):
    good, bad = add(builder), add(builder, component="vae.decoder")
    builder.tree.blob(bad.blobs["package"].digest).write_bytes(b"rot")
    with pytest.raises(CorruptArtifact, match="verify --repair"):
        push(builder, site.address)
    assert list_remote(site.address) == [good]

    add(node, component="vae.decoder")
    push(node, site.address)
    assert ids(pull(builder, site.address, trust_unsigned=True).transferred) == {bad.id}
    assert builder.read(bad) == node.read(bad)


def test_a_listing_reports_damage_and_ignores_strangers(site, builder, caplog):
    good, bad = add(builder), add(builder, revision="r2")
    push(builder, site.address, trust_unsigned=True)
    site.change({remote_paths.manifest(bad.key): b"[", "v1/entries/notes.txt": b"", "v2/x": b""})
    assert list_remote(site.address) == [good]
    [warning] = [record for record in caplog.records if record.name == "warmpipe"]
    assert bad.id[:8] in warning.message
