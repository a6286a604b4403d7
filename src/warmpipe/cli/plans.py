"""`build` and `check`, which take the same description of what will be served."""

import contextlib
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from warmpipe.cli import flags
from warmpipe.cli.output import counted, print_json, print_table, say
from warmpipe.cli.sections import CommandInSections
from warmpipe.errors import UsageError, WarmpipeError
from warmpipe.keys.explain import quoted
from warmpipe.store import Store
from warmpipe.system import settings

if TYPE_CHECKING:
    from warmpipe.plan.job import Job
    from warmpipe.plan.running import JobResult

_JOB_OPTIONS = (
    click.argument("model", required=False, shell_complete=flags.complete_models),
    click.option(
        "--plan", type=flags.PATH, metavar="FILE", help="A TOML file of [[build]] tables."
    ),
    click.option(
        "--factory", metavar="MODULE:FUNCTION", help="Your function that returns the pipeline."
    ),
    click.option("--no-weights", is_flag=True, help="Read only configs, and make the weights up."),
    click.option("--pipeline", metavar="CLASS", help="Load the model as this class of diffusers."),
    click.option("--scheduler", metavar="CLASS", help="Use this scheduler of diffusers."),
    click.option("--config", metavar="MODEL", help="For a single file: where its configs are."),
    click.option("--revision", help="A branch, tag or commit."),
    click.option("--variant", help="Which weight files, such as fp16."),
    click.option("--dtype", help="float32, float16 or bfloat16."),
    click.option("--device", help="cpu or cuda. Default: cuda if there is one."),
    click.option("--size", metavar="WxH", multiple=True, help="In pixels. Repeatable."),
    click.option("--batch", metavar="N", multiple=True, help="Images in a call. Repeatable."),
    click.option(
        "--guidance/--no-guidance",
        default=None,
        help="Whether guidance doubles the denoiser's batch.",
    ),
    click.option(
        "--arg", metavar="NAME=VALUE", multiple=True, help="Another call argument. Repeatable."
    ),
    click.option("--mode", help="As attach(mode=...): max-autotune builds tuned graphs."),
    click.option("--dynamic", is_flag=True, help="One graph for a range of sizes."),
    click.option(
        "--range",
        "ranges",
        metavar="NAME=LOW:HIGH[:STEP]",
        multiple=True,
        help="Sizes that the dynamic graph must serve, such as batch=1:4. Repeatable.",
    ),
    click.option("--regional", is_flag=True, help="One graph for each kind of repeated block."),
    click.option("--channels-last", is_flag=True, help="As attach(channels_last=True)."),
    click.option(
        "--components", metavar="NAMES", multiple=True, help="What to compile: names, or all."
    ),
    click.option("--quantization", metavar="SCHEME", help="Such as torchao-int8, or a .gguf file."),
    click.option("--layerwise-casting", metavar="DTYPE", help="Store weights so, such as float8."),
    click.option("--offload", metavar="KIND", help="model, group or disk; or group:blocks=2."),
    click.option("--step-cache", metavar="NAME", help="Such as first-block:threshold=0.1."),
    click.option(
        "--setup", metavar="STEP", multiple=True, help="Such as 'vae.enable_tiling()'. Repeatable."
    ),
    click.option(
        "--prepare", metavar="MODULE:FUNCTION", help="Your function that changes the pipeline."
    ),
    click.option(
        "--switches",
        metavar="NAME=VALUE",
        multiple=True,
        help="Such as autocast=bfloat16. Repeatable.",
    ),
    click.option("--parallel", metavar="SPLIT", help="Build for ranks, such as ulysses=2,ring=2."),
    click.option(
        "--tensors",
        metavar="[ARGUMENT=]FILE",
        multiple=True,
        help="Call arguments from a safetensors file. Repeatable.",
    ),
    click.option(
        "--shapes",
        metavar="ARGUMENT=AxBxC",
        multiple=True,
        help="A call argument that is a made-up tensor. Repeatable.",
    ),
)
_SECTIONS = {
    "What to load": ["--plan", "--dtype", "--device", "--revision", "--variant", "--no-weights"],
    "Which calls to serve": ["--size", "--batch", "--guidance", "--arg", "--tensors", "--shapes"],
    "What kind of graphs": [
        "--mode",
        "--dynamic",
        "--range",
        "--components",
        "--regional",
        "--channels-last",
    ],
    "How your program sets the pipeline up": [
        "--quantization",
        "--offload",
        "--layerwise-casting",
        "--step-cache",
        "--parallel",
        "--setup",
        "--switches",
        "--prepare",
    ],
    "Other ways to load it": ["--pipeline", "--scheduler", "--config", "--factory"],
}


def _job_options(command: flags.Command) -> flags.Command:
    for option in reversed(_JOB_OPTIONS):
        command = option(command)
    return command


@click.command(cls=CommandInSections, sections=_SECTIONS)
@_job_options
@click.option("--retry", is_flag=True, help="Try again what failed before.")
@click.option(
    "--jobs",
    "-j",
    "at_once",
    metavar="N",
    help="Graphs to compile at once. Default: auto, as many as cores and memory allow.",
)
@flags.lock("Write the entries that the calls need to this lock file.")
@flags.common
def build(
    no_weights: bool,
    lock: Path | None,
    retry: bool,
    at_once: str | None,
    as_json: bool,
    cache_dir: Path | None,
    **given: Any,
) -> None:
    """Compile a pipeline's graphs ahead of time.

    MODEL is a Hub id, a folder or a .safetensors file. Start the command on many machines that
    share the cache, and each takes different graphs.

    \b
    Examples:
      cachectl build google/ddpm-cifar10-32
      cachectl build ./sdxl --dtype fp16 --size 1024x1024 --size 832x1216 --batch 1 --batch 4
      cachectl build ./flux --dtype bf16 --quantization torchao-int8 --offload model
      cachectl build --plan plan.toml --no-weights --lock warmpipe.lock
    """
    from warmpipe.plan import lock_file

    count = settings.jobs(at_once, default="auto", name="--jobs")
    if lock:
        lock_file.require_replaceable(lock)
    with _working_on(**given) as jobs:
        from warmpipe.plan import running

        folder = settings.cache_dir(cache_dir)
        outcomes = running.build(jobs, folder, retry=retry, at_once=count, weights=not no_weights)
    _report(outcomes, as_json)  # It exits after a problem, so that no lock file is incomplete.
    if lock:
        manifests = running.stored_entries(outcomes, folder)
        lock_file.write_lock_file(lock, manifests)
        say(f"Wrote {counted(len(manifests))} to {lock}.")


@click.command(cls=CommandInSections, sections=_SECTIONS)
@_job_options
@flags.lock("Check this lock file's entries instead, with no torch and no model.")
@flags.common
def check(
    no_weights: bool, lock: Path | None, as_json: bool, cache_dir: Path | None, **given: Any
) -> None:
    """Exit 0 if this machine would start without compiling.

    Otherwise say what is missing. It takes the arguments of `build`, and compiles nothing. Graphs
    that it downloads stay in the cache.

    \b
    Examples:
      cachectl check google/ddpm-cifar10-32
      cachectl check --plan plan.toml --no-weights
      cachectl check --lock warmpipe.lock
    """
    if lock:
        if any(given.values()) or given["guidance"] is not None:
            raise UsageError(
                "check either a lock file, or a MODEL or --plan. Run it once for each."
            )
        return _check_lock(lock, Store(settings.cache_dir(cache_dir), read_only=True), as_json)
    with _working_on(**given) as jobs:
        from warmpipe.plan import running

        outcomes = running.check(jobs, settings.cache_dir(cache_dir), weights=not no_weights)
    _report(outcomes, as_json)


def _check_lock(path: Path, store: Store, as_json: bool) -> None:
    from warmpipe.plan import lock_file, locked_entries

    lock = lock_file.read_lock_file(path)
    problems = dict(locked_entries.problems(store, lock))
    graphs = [
        _graph(each.id, each.component, each.model)
        for each in lock.values()
        if each not in problems
    ]
    _print_result(graphs, [(each.model, error) for each, error in problems.items()], as_json)


@contextlib.contextmanager
def _working_on(
    plan: Path | None,
    guidance: bool | None,
    arg: Sequence[str],
    ranges: Sequence[str],
    **given: Any,
) -> Iterator[list["Job"]]:
    from warmpipe.cli.progress import showing_activity

    given |= {name: [*given[name]] for name in ("size", "batch", "components", "setup")}
    given["tensors"] = given["tensors"] and [[*given["tensors"]]]  # The files are for one call.
    given["call"] = dict(map(_call_argument, arg))
    for name in ("shapes", "switches"):
        given[name] = dict(text.partition("=")[::2] for text in given[name])
    given["dynamic"] = dict(map(_size_range, ranges)) or given["dynamic"]
    table = {key: value for key, value in given.items() if value}
    jobs = _jobs(plan, table if guidance is None else {**table, "guidance": guidance})
    # A factory's module is found as `python -m` would find it, and beside the plan.
    sys.path += [str(Path.cwd()), *([str(plan.parent.absolute())] if plan else [])]
    # Send what a pipeline prints to stderr, so that stdout has only this command's output.
    with showing_activity(), contextlib.redirect_stdout(sys.stderr):
        yield jobs


def _size_range(text: str) -> tuple[str, list[int]]:
    name, _, bounds = text.partition("=")
    if not re.fullmatch(r"[0-9]{1,9}(:[0-9]{1,9}){1,2}", bounds.strip()):
        raise UsageError(f"--range is {quoted(text)}. Write it as batch=1:4 or height=512:1024:64.")
    return name.strip(), [*map(int, bounds.split(":"))]


def _call_argument(text: str) -> tuple[str, Any]:
    """Parses `--arg NAME=VALUE`. The value is TOML, as in a plan, or else plain text."""
    import tomllib

    from warmpipe.plan import bounded_toml

    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"--arg is {quoted(text)}. Write it as NAME=VALUE.")
    spelled = value.lower() if value in ("True", "False") else value
    try:
        return name.strip(), bounded_toml.parse(f"value = {spelled}")["value"]
    except bounded_toml.OverLimit as error:
        raise UsageError(
            f"--arg {quoted(text)} has {error}. Make it smaller, or put it in quotes if it is text."
        ) from None
    except tomllib.TOMLDecodeError:
        return name.strip(), value


def _jobs(plan: Path | None, table: dict[str, Any]) -> list["Job"]:
    from warmpipe.plan.file import read_plan
    from warmpipe.plan.job_options import expand

    if plan and table:
        raise UsageError(f"--plan says it all. Move {', '.join(table)} into the plan.")
    if not plan and not table.keys() & {"model", "factory"}:
        raise UsageError("name a MODEL, a --factory or a --plan.")
    return read_plan(plan) if plan else expand(table)


def _report(outcomes: list["JobResult"], as_json: bool) -> None:
    compiled = {entry_id for outcome in outcomes for entry_id in outcome.compiled}
    reused = {entry_id for outcome in outcomes for entry_id in outcome.reused}
    graphs = [
        _graph(entry_id, kind, job, compiled=entry_id in compiled, reused=entry_id in reused)
        for entry_id, (kind, job) in {
            entry_id: (kind, str(outcome.job))
            for outcome in reversed(outcomes)
            for entry_id, kind in outcome.entries.items()
        }.items()
    ]
    problems = [(str(outcome.job), problem) for outcome in outcomes for problem in outcome.problems]
    _print_result(graphs, problems, as_json)


def _graph(
    entry_id: str, kind: str, job: str, *, compiled: bool = False, reused: bool = False
) -> dict[str, Any]:
    return {"id": entry_id, "component": kind, "compiled": compiled, "reused": reused, "job": job}


def _origin(graph: dict[str, Any]) -> str:
    return next((word for word in ("compiled", "reused") if graph[word]), "cached")


def _print_result(
    graphs: list[dict[str, Any]], problems: list[tuple[str, WarmpipeError]], as_json: bool
) -> None:
    """Prints the graphs that are ready and each job's problems. It exits if there are any."""
    if as_json:
        listed = [_problem_as_json(job, problem) for job, problem in problems]
        print_json({"ok": not problems, "graphs": graphs, "problems": listed})
    elif graphs:
        rows = [(str(g["id"])[:12], g["component"], _origin(g), g["job"]) for g in graphs]
        print_table(rows, ["ID", "COMPONENT", "GRAPH", "FOR"])
    for job, problem in problems:
        say(f"error: {job}: {type(problem).__name__}: {problem}")
    trouble = f"; {counted(len(problems), 'problem', 'problems')}" if problems else ""
    origins = Counter(map(_origin, graphs))
    reused = f", {origins['reused']} reused" if origins["reused"] else ""
    ready = counted(len(graphs), "graph", "graphs")
    say(f"{ready} ready, {origins['compiled']} compiled{reused}{trouble}")
    if problems:
        sys.exit(2 if all(isinstance(p, UsageError) for _, p in problems) else 1)


def _problem_as_json(job: str, problem: Exception) -> dict[str, Any]:
    return {
        "job": job,
        "error": type(problem).__name__,
        "message": str(problem),
        "differences": [found._asdict() for found in getattr(problem, "differences", ())],
    }
