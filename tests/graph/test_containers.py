"""Each kind of container is put back as it was, whole or one write at a time."""

from collections import OrderedDict, deque

import pytest

from warmpipe.graph.containers import Contents


class Frozen(OrderedDict):
    def __setitem__(self, key, value):
        if key in self:
            raise TypeError("it is frozen")
        super().__setitem__(key, value)


ONE_WRITE = {
    "new key": (lambda: {"a": 1}, lambda box: box.update(b=2)),
    "equal value": (lambda: {"a": 1}, lambda box: box.update(a=1.0)),
    "subclass": (lambda: Frozen(a=1), lambda box: OrderedDict.__setitem__(box, "a", 2)),
    "new member": (lambda: type("Box", (), {}), lambda box: setattr(box, "a", 2)),
    "member": (lambda: type("Box", (), {"a": 1}), lambda box: setattr(box, "a", 2)),
    "appended": (lambda: [1, 2], lambda box: box.append(3)),
    "replaced": (lambda: [1, 1], lambda box: box.__setitem__(0, 3)),
    "deque": (lambda: deque([1], maxlen=1), lambda box: box.append(2)),
    "set": (lambda: {1}, lambda box: box.add(2)),
}
REMOVALS = {
    "deleted key": (lambda: {"a": 1}, dict.clear),
    "shortened": (lambda: [1, 2], list.pop),
    "reordered": (lambda: [1, 2], list.reverse),
    "emptied set": (lambda: {1}, set.clear),
}


@pytest.mark.parametrize("case", ONE_WRITE | REMOVALS)
def test_a_change_is_seen_and_undone(case):
    make, change = (ONE_WRITE | REMOVALS)[case]
    before = Contents(make())
    change(before.container)
    assert not before.is_same(before.now())
    before.undo(before.now())
    assert before.is_same(before.now())


@pytest.mark.parametrize("case", ONE_WRITE)
def test_one_write_is_taken_back(case):
    make, change = ONE_WRITE[case]
    before = Contents(make())
    change(before.container)
    ((key, value),) = before.written(before.now()).items()
    before.take_back(key, value)
    assert before.is_same(before.now())


@pytest.mark.parametrize(
    ("make", "add"),
    [(list, list.append), (deque, deque.append), (set, set.add), (dict, dict.setdefault)],
)
def test_what_was_written_later_stays(make, add):
    box = make()
    before = Contents(box)
    add(box, "ours")
    after = before.now()
    add(box, "theirs")
    before.undo(after)
    assert [*box] == ["theirs"]
