"""Object headers are read by address, so each reading is held against what Python says."""

import copy
import sys
import types
from collections import OrderedDict

import pytest

from warmpipe.graph.state import headers


class Plain:
    pass


class Other:
    pass


class Settings(OrderedDict):
    pass


def notices(reading, change):
    before = reading()
    assert reading() == before
    change()
    return reading() != before


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="its layout has not been looked at")
def test_the_quick_way_is_taken():
    assert all(map(headers._is_readable, (headers._CLASS, headers._SIZE, headers._ATTRIBUTES)))
    assert (headers.versions([]) is not None) == (sys.version_info < (3, 13))


@pytest.mark.parametrize("field", ["_CLASS", "_SIZE", "_VERSION", "_ATTRIBUTES"])
def test_a_field_that_has_moved_is_not_trusted(field, monkeypatch):
    monkeypatch.setattr(headers, field, 0)  # The reference count.
    assert not headers._is_readable.__wrapped__(0)


@pytest.mark.parametrize("index", [0, 499, 999])
def test_one_change_among_many_objects_is_noticed(index):
    objects = [Plain() for _ in range(1000)]
    dicts, changed = [*map(vars, objects)], objects[index]
    assert notices(headers.classes(objects), lambda: setattr(changed, "__class__", Other))
    assert notices(headers.emptiness(dicts), lambda: setattr(changed, "name", 1))
    if reading := headers.versions(dicts):
        assert notices(reading, lambda: setattr(changed, "name", 2))
    assert notices(headers.attribute_dicts(objects), lambda: setattr(changed, "__dict__", {}))


@pytest.mark.parametrize("make", [Plain, Settings, lambda: lambda: None])
def test_a_replaced_dict_is_noticed_wherever_the_class_keeps_it(make):
    owner = make()
    attributes, reading = vars(owner), headers.attribute_dicts([types.SimpleNamespace(), owner])
    assert not notices(reading, lambda: attributes.update(name=1))
    assert notices(reading, lambda: setattr(owner, "__dict__", dict(attributes)))


@pytest.mark.parametrize("kind", [dict, OrderedDict, Settings, set])
def test_a_first_item_is_noticed(kind):
    container = kind()
    assert notices(headers.emptiness([{}, container, []]), lambda: container.update({1: 2}))


def test_a_reading_is_never_copied_away_from_its_objects():
    with pytest.raises(TypeError, match="can't be copied"):
        copy.deepcopy(headers.classes([Plain()]))
