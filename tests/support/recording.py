"""Records small pipelines' calls, and checks plans against them without a compile."""

import tomllib

import warmpipe
from support.schemas import validator
from warmpipe.plan import from_records, running
from warmpipe.plan.file import read_plan
from warmpipe.store import Store
from warmpipe.store.contents.recorded_calls import RECORDS


def records_in(cache):
    return [*map(from_records.planned, RECORDS.total(Store(cache).tree))]


def record(pipe, cache, call, **options):
    """Records a call, and returns the text of the plan."""
    with warmpipe.attach(pipe, cache_dir=cache, on_miss="eager", **options):
        call()
    text = from_records.plan_text(records_in(cache))
    if "build" in (plan := tomllib.loads(text)):
        validator("plan").validate(plan)
    return text


def check(text, folder, *, weights=False):
    """The keys that a plan would build, and its problems other than that they aren't built."""
    (folder / "plan.toml").write_text(text)
    outcomes = running.check(read_plan(folder / "plan.toml"), folder / "empty", weights=weights)
    problems = [str(problem) for outcome in outcomes for problem in outcome.problems]
    missing = [each for each in problems if each.startswith("no cached graph")]
    return len(missing), [each for each in problems if each not in missing]
