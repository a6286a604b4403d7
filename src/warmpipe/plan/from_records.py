"""Writes a plan from the records of calls."""

from typing import Any

from msgspec.structs import replace

from warmpipe.errors import UsageError
from warmpipe.integrations.plan_terms import QUANTIZATIONS
from warmpipe.keys.explain import printable
from warmpipe.plan import toml_files
from warmpipe.plan.job_options import expand
from warmpipe.store.contents.recorded_calls import RecordedCall

# The keys that a node records, in the order in which they are written. A record comes from another
# machine, so a key that runs code or reads a file must never be among them.
_KEYS = (
    *("model", "revision", "pipeline", "scheduler", "dtype", "device", "size", "batch", "guidance"),
    *("mode", "dynamic", "regional", "channels_last", "components"),
    *("quantization", "layerwise_casting", "offload", "step_cache", "parallel", "call", "shapes"),
)
_HEADING = "# Written by `cachectl plan` from recorded calls, the most used first.\n"
_ADVICE = "To build it, write a factory for this set-up, and name that in place of the model."
_FOLDER_ADVICE = "# A node sends only the name of its model's folder. Point `model` at your copy.\n"


def planned(record: RecordedCall) -> RecordedCall:
    """The record as it goes into a plan. It has obstacles unless `build` would accept its table."""
    build = {key: record.build[key] for key in _KEYS if key in record.build}
    if len(record.shapes) > 1:  # As with a text encoder that does not pad the prompt.
        build.setdefault("dynamic", True)
    obstacles = [*record.obstacles]
    if not _is_writable(build):
        build, obstacles = {}, [*obstacles, "its record is malformed"]
    if unknown := sorted(record.build.keys() - {*_KEYS}):
        obstacles.append(f"its record has {', '.join(unknown)}, which this release does not record")
    if "quantization" in build and not _is_a_scheme(build["quantization"]):
        obstacles.append("its record has a quantization that this release does not record")
    try:
        if not obstacles and len(expand(build)) > 1:
            obstacles.append("its record is of several calls")
    except UsageError as error:
        obstacles.append(str(error).rstrip("."))
    return replace(record, build=build, obstacles=obstacles)


def plan_text(records: list[RecordedCall]) -> str:
    """A plan with a table for each record. One that has obstacles is there as a comment."""
    tables = []
    for record in records:
        count = f"# {record.times} {'call' if record.times == 1 else 'calls'}"
        table = toml_files.table_text("build", record.build)
        if record.obstacles:
            lines = [f"- {obstacle}" for obstacle in record.obstacles]
            lines += [_ADVICE, *table.split("\n")[:-1]] if record.build else []
            table = "".join(f"# {printable(line)}\n" for line in lines)
            count += ", which a plan can't express:"
        elif len(record.shapes) > 1:
            count += ", whose shapes vary with their values"
        if not record.obstacles and str(record.build.get("model")).startswith("./"):
            table = _FOLDER_ADVICE + table
        tables.append(f"{count}\n{table}")
    return "\n".join([_HEADING, *tables])


def _is_a_scheme(quantization: object) -> bool:
    """Whether it is a scheme's own name. Any other text may name a file, which `expand` opens."""
    name = quantization.get("name") if isinstance(quantization, dict) else quantization
    return isinstance(name, str) and name in QUANTIZATIONS


def _is_writable(build: dict[str, Any]) -> bool:
    try:
        return bool(toml_files.table_text("build", build))
    except (TypeError, RecursionError):  # TOML has no null.
        return False
