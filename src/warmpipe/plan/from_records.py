"""Writes a plan from the records of calls."""

from itertools import count
from pathlib import Path
from typing import Any

import tomli_w
from msgspec.structs import replace

from warmpipe.errors import UsageError
from warmpipe.integrations.plan_terms import QUANTIZATIONS
from warmpipe.keys.explain import printable
from warmpipe.plan import many_sizes, toml_files
from warmpipe.plan.job_options import expand
from warmpipe.store.contents.recorded_calls import MAX_NEEDS, RecordedCall

# The keys that a node records, in the order in which they are written. A record comes from another
# machine, so a key that runs code or reads a file must never be among them.
_KEYS = (
    *("model", "revision", "pipeline", "scheduler", "dtype", "device", "size", "batch", "guidance"),
    *("mode", "dynamic", "regional", "channels_last", "components"),
    *("quantization", "layerwise_casting", "offload", "step_cache", "parallel", "setup"),
    *("switches", "call", "shapes", "versions"),
)
_HEADING = "# Written by `cachectl plan` from recorded calls, the most used first.\n"
_ADVICE = (
    "To build it, remove the # from its table. Then name a function that makes your change, as in",
    'prepare = "module:function", or else put a factory in the place of model, pipeline and setup.',
    "A factory loads real weights, so build its plan without --no-weights.",
)
_FOLDERS_ADVICE = "# Point each of these at your copy. A path may be relative to this file.\n"


def planned(record: RecordedCall) -> RecordedCall:
    """The record as it goes into a plan. It has obstacles unless `build` would accept its table."""
    build = {key: record.build[key] for key in _KEYS if key in record.build}
    if len(record.shapes) > 1:  # As with a text encoder that does not pad the prompt.
        build.setdefault("dynamic", True)
    obstacles = [*record.obstacles]
    if len(record.needs) >= MAX_NEEDS and not build.get("dynamic"):
        obstacles.append(f"it calls its components in {MAX_NEEDS} or more ways")
    if not _is_writable(build):
        build, obstacles = {}, [*obstacles, "its record is malformed"]
    if unknown := sorted(record.build.keys() - {*_KEYS}):
        obstacles.append(f"its record has {', '.join(unknown)}, which this release does not record")
    if "quantization" in build and not _is_a_scheme(build["quantization"]):
        obstacles.append("its record has a quantization that this release does not record")
    try:
        if not obstacles and len(expand(build | {"needs": record.needs})) > 1:
            obstacles.append("its record is of several calls")
    except UsageError as error:
        obstacles.append(str(error).rstrip("."))
    return replace(record, build=build, obstacles=obstacles)


def plan_text(records: list[RecordedCall]) -> str:
    """A plan with a table for each record. One that has obstacles is there as a comment."""
    folders: dict[str, str] = {}
    tables = []
    for record in records:
        build = dict(record.build)
        if record.needs:
            build["needs"] = record.needs
        if isinstance(model := build.get("model"), str):
            build["model"] = _portable(model, folders)
        table = toml_files.table_text("build", build)
        if record.obstacles:
            lines = [f"- {obstacle}" for obstacle in record.obstacles]
            if record.build:
                lines += [*_ADVICE, *table.split("\n")[:-1]]
            table = "".join(f"# {printable(line)}\n" for line in lines)
        tables.append(f"# {record.times} {_remark(record)}\n{table}")
    if folders:
        tables.insert(0, _FOLDERS_ADVICE + tomli_w.dumps({"folders": folders}))
    return "\n".join([_HEADING, *tables])


def _remark(record: RecordedCall) -> str:
    calls = "call" if record.times == 1 else "calls"
    if record.obstacles:
        return f"{calls}, which a plan can't express:"
    if len(record.shapes) > many_sizes.MOST_EXACT_SIZES:
        return f"{calls} of {len(record.shapes)} sizes. `plan --exact` gives each its own graph."
    if len(record.shapes) > 1:
        return f"{calls}, whose shapes vary with their values"
    return calls if record.needs else f"{calls}, with no needs that `build` could check"


def _portable(model: str, folders: dict[str, str]) -> str:
    """A path from the current folder, if the model is inside it. Others get a name in `folders`."""
    if not model.startswith(("/", "./")):
        return model
    path = Path(model)
    if path.is_relative_to(Path.cwd()):
        return f"./{path.relative_to(Path.cwd())}"
    names = (f"{path.name}-{number}" if number > 1 else path.name for number in count(1))
    return next(name for name in names if folders.setdefault(name, model) == model)


def _is_a_scheme(quantization: object) -> bool:
    """Whether it is a scheme's own name. Any other text may name a file, which `expand` opens."""
    name = quantization.get("name") if isinstance(quantization, dict) else quantization
    return isinstance(name, str) and name in QUANTIZATIONS


def _is_writable(build: dict[str, Any]) -> bool:
    try:
        return bool(toml_files.table_text("build", build))
    except (TypeError, RecursionError):  # TOML has no null.
        return False
