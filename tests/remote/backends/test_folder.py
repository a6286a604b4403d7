import pytest

from support.entries import make_entry
from support.sites import list_remote
from warmpipe.errors import RemoteError
from warmpipe.remote.sync.commands import pull, push


def test_a_plain_cache_is_a_remote_and_is_only_read(builder, node):
    manifest = builder.publish(*make_entry())
    before = sorted(builder.root.rglob("*"))
    pull(node, builder.root, trust_unsigned=True)
    assert node.at(manifest.key) == manifest
    assert sorted(builder.root.rglob("*")) == before


def test_this_machines_size_limit_does_not_prune_the_remote(builder, tmp_path, monkeypatch):
    for name in "abc":
        builder.publish(*make_entry(component=name))
    monkeypatch.setenv("WARMPIPE_MAX_SIZE", "1")
    push(builder, tmp_path / "share")
    assert len(list_remote(tmp_path / "share")) == 3


def test_a_file_is_no_remote(builder, tmp_path):
    builder.publish(*make_entry())
    (tmp_path / "file").touch()
    with pytest.raises(RemoteError, match="Not a directory"):
        push(builder, tmp_path / "file")
