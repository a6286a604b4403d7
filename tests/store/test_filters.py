from datetime import UTC, datetime, timedelta

import pytest

from support.entries import make_entry
from warmpipe.errors import UsageError
from warmpipe.keys.entry import Entry
from warmpipe.store.units import format_duration, format_size, parse_age, parse_size
from warmpipe.store.upkeep.filters import parse_filters, parse_sort

OLD = Entry.from_manifest(
    make_entry(torch_version="2.9.1+cu128", revision="3f9a1c07d2", model="Acme/old [v1]")[0],
    last_used=datetime.now(UTC) - timedelta(days=40),
    pinned=True,
)
NEW = Entry.from_manifest(make_entry(dtype="float16", force_upcast=True, payload=bytes(5000))[0])


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("10GB", 10**10),
        ("10 gb", 10**10),
        (" 10G ", 10**10),
        ("1.5GiB", 3 << 29),
        ("512Mi", 1 << 29),
        (".5 kB", 500),
        ("4096", 4096),
        (4096, 4096),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30d", 2_592_000), ("2 weeks", 1_209_600), ("1.5H", 5400), ("5m", 300), ("1 mo", 2_592_000)],
)
def test_ages(text, seconds):
    assert parse_age(text) == seconds


@pytest.mark.parametrize("text", ["", "-1GB", "1,5GB", "ten", "nan", "10 XB", "9" * 5000, -1, True])
def test_what_is_not_a_size(text):
    with pytest.raises(UsageError, match="Write it like 500MB"):
        parse_size(text)


@pytest.mark.parametrize("text", ["30", "5ms", "-1d", "yesterday", -1, float("nan")])
def test_what_is_not_an_age(text):
    with pytest.raises(UsageError, match="Write it like 12h"):
        parse_age(text)


def test_amounts_for_people():
    assert [format_size(size) for size in (999, 999_990, 3_500_000)] == [
        "999 B",
        "1.0 MB",
        "3.5 MB",
    ]
    assert [format_duration(each) for each in (-5, 90, 7200)] == [
        "0 seconds",
        "90 seconds",
        "2 hours",
    ]


@pytest.mark.parametrize(
    ("text", "passing"),
    [
        ("dtype=fp16", [NEW]),
        ("dtype != float16", [OLD]),
        ("model=acme/*", [OLD, NEW]),
        ("model=Acme/old [v1]", [OLD]),
        ("model=acme", []),
        ("revision=3f9a1c0", [OLD]),
        ("revision=r", []),
        (f"id={NEW.id[:6]}", [NEW]),
        ("torch_version<2.13", [OLD]),
        ("torch<=2.13", [OLD, NEW]),
        ("torch-version==2.13", [NEW]),
        ("torch=2.1", []),
        ("torch=*cu128", [OLD]),
        ("size>4kB", [NEW]),
        ("last_used>30d", [OLD]),
        ("created<1 hour", [OLD, NEW]),
        ("pinned=yes", [OLD]),
        ("force_upcast=false", [OLD]),
    ],
)
def test_filters(text, passing):
    assert list(filter(parse_filters([text]), [OLD, NEW])) == passing


def test_every_filter_must_pass():
    assert not parse_filters(["pinned=true", "dtype=float16"])(OLD)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("float16", "Write it like dtype=float16"),
        ("", "Write it like dtype=float16"),
        ("model=", "Write it like dtype=float16"),
        ("dtpye=float16", "Did you mean 'dtype'"),
        ("model>a", "Use = or !="),
        ("pinned=maybe", "true or false"),
        ("created=3d", "compared with an age"),
    ],
)
def test_a_bad_filter_is_explained(text, advice):
    with pytest.raises(UsageError, match=advice):
        parse_filters([text])


def test_orders():
    for text in ("size", "last_used", "torch:desc", "dtype", "pinned:asc", "force_upcast:desc"):
        assert parse_sort(text)([OLD, NEW]) == [NEW, OLD]
    with pytest.raises(UsageError, match="size:asc"):
        parse_sort("size:up")
