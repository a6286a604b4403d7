"""Lock files that two branches have written, merged by git, and those of the first release."""

import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from support.entries import make_entry
from warmpipe import UsageError
from warmpipe.plan.lock_file import read_lock_file, require_replaceable, write_lock_file
from warmpipe.store import Store

RELEASED = Path(__file__).with_name("released.lock")
EXAMPLE = Path(__file__).parents[2] / "cache_schema/v1/example"


def entries(*batches, payload=None):
    return [make_entry(shape=(batch, 4), payload=payload)[0] for batch in batches]


def contents(builds):
    return {build.content for build in builds}


class Repository:
    def __init__(self, folder, style="merge"):
        self.lock, self._style = folder / "warmpipe.lock", style
        self._git("init", "--initial-branch=ours")

    def merge(self, ours, theirs):
        """Builds on two branches, and keeps both sides of a conflict. Says if there was none."""
        self._commit()
        self._git("checkout", "-b", "theirs")
        self._build(theirs)
        self._git("checkout", "ours")
        self._build(ours)
        is_clean = self._git("merge", "theirs", check=False).returncode == 0
        text = re.sub(r"(?ms)^\|{7}.*?^(?=={7})", "", self.lock.read_text())
        self.lock.write_text(re.sub(r"(?m)^(<{7}|={7}|>{7}).*\n", "", text))
        return is_clean

    def locked(self):
        return contents(read_lock_file(self.lock).values())

    def _build(self, manifests):
        write_lock_file(self.lock, manifests)
        self._commit()

    def _commit(self):
        self._git("add", "--all")
        self._git("commit", "--allow-empty", "--message=Build")

    def _git(self, *words, check=True):
        options = ["user.name=A", "user.email=a@example.com", f"merge.conflictStyle={self._style}"]
        command = ["git", *(word for option in options for word in ("-c", option)), *words]
        environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.run(
            command, cwd=self.lock.parent, env=environment, check=check, capture_output=True
        )


@pytest.mark.parametrize("style", ["merge", "diff3"])
@pytest.mark.parametrize(
    ("ours", "theirs", "is_clean", "merged"),
    [
        ([1, 2, 5], [2, 5, 6], True, [1, 2, 5, 6]),
        ([2, 3, 5], [2, 3, 5], True, [2, 3, 5]),
        ([5], [2, 5, 6], True, [5, 6]),
        ([2, 3, 5], [2, 4, 5], False, [2, 3, 4, 5]),
        ([2, 5, 6, 7], [2, 5, 7, 8], False, [2, 5, 6, 7, 8]),
    ],
)
def test_a_merge_has_the_entries_of_both_builds(ours, theirs, is_clean, merged, style, tmp_path):
    repository = Repository(tmp_path, style)
    write_lock_file(repository.lock, entries(2, 5))
    assert repository.merge(entries(*ours), entries(*theirs)) == is_clean
    assert repository.locked() == contents(entries(*merged))


def test_each_branch_may_build_another_graph_again(tmp_path):
    repository = Repository(tmp_path)
    write_lock_file(repository.lock, entries(1, 2))
    first, second = entries(1, 2, payload=b"again")
    assert repository.merge([first, *entries(2)], [*entries(1), second])
    assert repository.locked() == contents([first, second])


def test_two_builds_of_one_graph_need_a_choice(tmp_path):
    repository = Repository(tmp_path)
    write_lock_file(repository.lock, entries(1))
    assert not repository.merge(entries(1, 2), entries(1) + entries(2, payload=b"other"))
    with pytest.raises(UsageError, match="twice, with different contents"):
        repository.locked()


@pytest.mark.parametrize("base", ["", RELEASED.read_text()], ids=["no file", "a released file"])
def test_both_branches_may_write_the_whole_file(base, tmp_path):
    repository = Repository(tmp_path)
    if base:
        repository.lock.write_text(base)
    assert not repository.merge(entries(1, 2), entries(2, 3))
    assert repository.locked() == contents(entries(1, 2, 3))


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(100))
def test_no_merge_loses_an_entry_or_makes_one_up(seed, tmp_path):
    chance = random.Random(seed)
    base, ours, theirs = ({*chance.sample(range(1, 13), chance.randint(1, 9))} for _ in range(3))
    repository = Repository(tmp_path, chance.choice(["merge", "diff3"]))
    write_lock_file(repository.lock, entries(*base))
    repository.merge(entries(*ours), entries(*theirs))
    needed = (ours & theirs) | ((ours | theirs) - base)
    assert contents(entries(*needed)) <= repository.locked() <= contents(entries(*ours | theirs))


def test_a_released_lock_file_opens_and_may_be_replaced():
    assert contents(read_lock_file(RELEASED).values()) == contents(Store(EXAMPLE).scan(""))
    require_replaceable(RELEASED)
