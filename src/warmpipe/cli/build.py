"""`build` and `check`, which take the same description of what will be served."""

import contextlib
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warmpipe import settings
from warmpipe.cli.common import CacheDir, Json, counted, print_json, print_table, say
from warmpipe.errors import UsageError

if TYPE_CHECKING:
    from warmpipe.plan.jobs import Job
    from warmpipe.plan.running import Outcome

_BUILD_HELP = """Compile a pipeline's graphs ahead of time.

Start it on many machines that share the cache, and each takes different graphs.

\b
Examples:
  cachectl build google/ddpm-cifar10-32
  cachectl build ./sdxl --dtype fp16 --size 1024x1024 --size 832x1216 --batch 1 --batch 4
  cachectl build --plan plan.toml
"""
_CHECK_HELP = """Exit 0 if this machine would start without compiling; else say what is missing.

It compiles nothing and writes nothing.

\b
Examples:
  cachectl check google/ddpm-cifar10-32
  cachectl check --plan plan.toml
"""


def _option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


def _command(name: str, help_text: str) -> Callable[..., None]:
    builds = name == "build"

    def command(
        model: Annotated[str | None, typer.Argument(help="A Hub id or a folder.")] = None,
        plan: Annotated[Path | None, _option("A TOML file of [[build]] tables.", "FILE")] = None,
        factory: Annotated[
            str | None, _option("Your function that returns the pipeline.", "MODULE:FUNCTION")
        ] = None,
        revision: Annotated[str | None, _option("A branch, tag or commit.")] = None,
        variant: Annotated[str | None, _option("Which weight files, such as fp16.")] = None,
        dtype: Annotated[str | None, _option("float32, float16 or bfloat16.")] = None,
        device: Annotated[
            str | None, _option("cpu or cuda. Default: cuda if there is one.")
        ] = None,
        size: Annotated[list[str] | None, _option("In pixels. Repeatable.", "WxH")] = None,
        batch: Annotated[list[str] | None, _option("Images in a call. Repeatable.", "N")] = None,
        guidance: Annotated[
            bool | None, _option("Whether guidance doubles the denoiser's batch.")
        ] = None,
        arg: Annotated[
            list[str] | None, _option("Another call argument. Repeatable.", "NAME=VALUE")
        ] = None,
        dynamic: Annotated[
            bool, typer.Option("--dynamic", help="One graph for a range of sizes.")
        ] = False,
        regional: Annotated[
            bool, typer.Option("--regional", help="One graph for each kind of repeated block.")
        ] = False,
        channels_last: Annotated[
            bool, typer.Option("--channels-last", help="As attach(channels_last=True).")
        ] = False,
        retry: Annotated[
            bool, typer.Option("--retry", help="Try again what failed before.", hidden=not builds)
        ] = False,
        cache_dir: CacheDir = None,
        json: Json = False,
    ) -> None:
        table = {
            **{"model": model, "factory": factory, "revision": revision, "variant": variant},
            **{"dtype": dtype, "device": device, "size": size, "batch": batch},
            **{"dynamic": dynamic, "regional": regional, "channels_last": channels_last},
            "call": dict(map(_call_argument, arg or ())),
        }
        given = {key: value for key, value in table.items() if value}
        jobs = _jobs(plan, given if guidance is None else {**given, "guidance": guidance})
        # A factory's module is found as `python -m` would find it, and beside the plan.
        sys.path += [str(Path.cwd()), *([str(plan.parent.absolute())] if plan else [])]

        from warmpipe.cli.progress import showing_activity

        # What a pipeline prints is not this command's data.
        with showing_activity(), contextlib.redirect_stdout(sys.stderr):
            from warmpipe.plan import running

            folder = settings.cache_dir(cache_dir)
            outcomes = (
                running.build(jobs, folder, retry=retry) if builds else running.check(jobs, folder)
            )
        _report(outcomes, json)

    command.__name__, command.__doc__ = name, help_text
    return command


def _call_argument(text: str) -> tuple[str, Any]:
    """The value is read as in a plan, and as plain text where it is no TOML."""
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"--arg is {text!r}. Write it as NAME=VALUE.")
    try:
        return name.strip(), tomllib.loads(
            f"value = {value.lower() if value in ('True', 'False') else value}"
        )["value"]
    except tomllib.TOMLDecodeError:
        return name.strip(), value


def _jobs(plan: Path | None, table: dict[str, Any]) -> list["Job"]:
    from warmpipe.plan.file import read_plan
    from warmpipe.plan.jobs import expand

    if plan and table:
        raise UsageError(f"--plan says it all. Move {', '.join(table)} into the plan.")
    if not plan and not table.keys() & {"model", "factory"}:
        raise UsageError("name a MODEL, a --factory or a --plan.")
    return read_plan(plan) if plan else expand(table)


def _report(outcomes: list["Outcome"], as_json: bool) -> None:
    compiled = {entry_id for outcome in outcomes for entry_id in outcome.compiled}
    graphs = [
        {"id": entry_id, "component": kind, "compiled": entry_id in compiled, "job": job}
        for entry_id, (kind, job) in {
            entry_id: (kind, str(outcome.job))
            for outcome in reversed(outcomes)
            for entry_id, kind in outcome.entries.items()
        }.items()
    ]
    problems = [(outcome.job, problem) for outcome in outcomes for problem in outcome.problems]
    if as_json:
        listed = [_problem_as_json(job, problem) for job, problem in problems]
        print_json({"ok": not problems, "graphs": graphs, "problems": listed})
    elif graphs:
        rows = [
            (str(g["id"])[:12], g["component"], "compiled" if g["compiled"] else "cached", g["job"])
            for g in graphs
        ]
        print_table(rows, ["ID", "COMPONENT", "GRAPH", "FOR"])
    for job, problem in problems:
        say(f"error: {job}: {type(problem).__name__}: {problem}")
    trouble = f"; {counted(len(problems), 'problem', 'problems')}" if problems else ""
    say(f"{counted(len(graphs), 'graph', 'graphs')} ready, {len(compiled)} compiled{trouble}")
    if problems:
        raise typer.Exit(2 if all(isinstance(p, UsageError) for _, p in problems) else 1)


def _problem_as_json(job: "Job", problem: Exception) -> dict[str, Any]:
    return {
        "job": str(job),
        "error": type(problem).__name__,
        "message": str(problem),
        "differences": [found._asdict() for found in getattr(problem, "differences", ())],
    }


build = _command("build", _BUILD_HELP)
check = _command("check", _CHECK_HELP)
