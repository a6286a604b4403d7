"""When a caller waits for its count to be written."""

import threading
from collections import Counter

import pytest

from support.hangs import Mount
from warmpipe.remote import kinds
from warmpipe.store import Store, log
from warmpipe.store.contents import tallies
from warmpipe.store.contents.recorded_calls import RECORDS, RecordedCall
from warmpipe.store.log import Log


class Call(str):
    def repeated(self, times):
        return RecordedCall({"model": str(self)}, [], [], times)


@pytest.fixture
def tree(tmp_path):
    store = Store(tmp_path / "cache")
    store.create()
    return store.tree


def written(tree):
    """What another process would read."""
    files = {path.name: path.read_bytes() for path in tree.top.glob("records/*")}
    return RECORDS.sum_of(files)


def test_each_of_several_threads_returns_only_once_its_call_is_written(tree):
    lacking = []

    def serve(name):
        for times in range(1, 9):  # In all, too few for a merge.
            RECORDS.keep(tree, Call(name))
            if Call(name).repeated(times) not in written(tree):
                lacking.append((name, times))

    threads = [threading.Thread(target=serve, args=[name]) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert lacking == []
    assert written(tree) == [Call(name).repeated(8) for name in "abcd"]


def test_a_hung_cache_is_waited_for_once_and_gets_every_call_later(tree, monkeypatch):
    mount = Mount(tree.root, monkeypatch.setattr)
    mount.hang()
    try:
        monkeypatch.setattr(log, "WAIT_SECONDS", 0.01)
        RECORDS.keep(tree, Call("a"))
        monkeypatch.setattr(log, "WAIT_SECONDS", None)  # Another wait would never end.
        later = threading.Thread(target=RECORDS.keep, args=(tree, Call("a")))
        later.start()
        later.join(60)
        assert not later.is_alive()
    finally:
        mount.answer()
    assert RECORDS.total(tree) == [Call("a").repeated(2)]


def test_after_a_failure_callers_leave_the_writing_to_the_thread():
    writes, answers = [], iter([False, True, True])

    def write(counts):
        writes.append(counts["call"])
        return next(answers)

    counts = Log(write, log.Pace(3600, 3600), 1)
    for _ in range(3):
        counts.keep("call")
    assert writes == [1]
    counts.flush()
    counts.keep("call")
    assert writes == [1, 3, 1]


@pytest.mark.parametrize(
    ("kind", "waits", "least"),
    [(kinds.FOLDER, 1000, 1), (kinds.CLOUDS["s3"], 49, 0.9), (kinds.HUB_BUCKET, 0, 0)],
)
def test_how_much_a_remote_has_whenever_the_process_is_killed(kind, waits, least):
    sent = [Counter()]

    def write(counts):
        sent.append(counts)
        return True

    calls = Log(write, kind.pace(3600), 1, writes_totals=True)
    for times in range(1, 1001):
        calls.keep("usual")
        assert sent[-1]["usual"] >= least * times
    assert len(sent) - 1 == waits
    calls.keep("rare")
    assert sent[-1]["rare"] >= least


def test_a_reader_outlasts_the_merges_of_a_busy_fleet(tree, monkeypatch):
    monkeypatch.setattr(tallies, "MAX_FILES", 1)
    RECORDS.keep(tree, Call("a"))
    read, reader, merges = tallies._read, threading.current_thread(), [*range(20)]

    def read_after_a_merge(path):
        if threading.current_thread() is reader and merges:
            merges.pop()
            RECORDS.keep(tree, Call("a"))
        return read(path)

    monkeypatch.setattr(tallies, "_read", read_after_a_merge)
    assert RECORDS.total(tree) == [Call("a").repeated(21)]
