"""Reads a plan file."""

from pathlib import Path
from typing import Any

from warmpipe.errors import UsageError
from warmpipe.keys.explain import quoted, suggestion
from warmpipe.plan import toml_files
from warmpipe.plan.job import Job
from warmpipe.plan.job_options import MAX_JOBS, expand

MAX_PLAN_BYTES = 4 << 20


def read_plan(path: Path) -> list[Job]:
    return toml_files.read(path, "plan", MAX_PLAN_BYTES, lambda plan: _jobs(plan, path.parent))


def _jobs(plan: dict[str, Any], folder: Path) -> list[Job]:
    for name in plan.keys() - {"build", "folders"}:
        hint = suggestion(name.lower(), ["build", "folders"]) or "Keys go under a [[build]] line."
        raise UsageError(f"there is no top-level key {quoted(name)}. {hint}")
    tables = plan.get("build", [])
    tables = tables if isinstance(tables, list) else [tables]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise UsageError("it has no [[build]] table.")
    if not isinstance(folders := plan.get("folders", {}), dict):
        raise UsageError('folders must be a table. Under [folders], write NAME = "PATH".')
    jobs: list[Job] = []
    for number, table in enumerate(tables, 1):
        if isinstance(model := table.get("model"), str):
            table["model"] = folders.get(model.strip(), model)
        try:
            jobs += expand(table, folder)
        except UsageError as error:
            raise UsageError(f"[[build]] {number}: {error}") from None
        if len(jobs) > MAX_JOBS:
            raise UsageError(f"it has more than {MAX_JOBS} combinations. Try dynamic = true.")
    return jobs
