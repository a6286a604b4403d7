"""Options that several commands take."""

from collections.abc import Callable
from pathlib import Path

import click

from warmpipe.system import settings

Command = Callable[..., None]


class _Path(click.Path):
    """A path that is checked as the library checks one. The base class gives shell completion."""

    def convert(
        self, value: settings.PathLike, param: click.Parameter | None, ctx: click.Context | None
    ) -> Path:
        return settings.path(value, param.opts[0] if param else "the path")


def _inherited_cache_dir(
    context: click.Context, _: click.Parameter, given: Path | None
) -> Path | None:
    """`--cache-dir` may also come before the command's name."""
    return given or context.find_root().params.get("cache_dir")


PATH = _Path()

filters = click.option(
    "--filter",
    "-f",
    "filters",
    metavar="TEST",
    multiple=True,
    help="Only entries that pass, such as dtype=float16, 'model=acme/*', 'size>10MB', "
    "'last_used>30d' or 'torch_version<2.13'. Repeatable.",
)
dry_run = click.option("--dry-run", is_flag=True, help="Say what would happen; change nothing.")
remote = click.option(
    "--remote",
    metavar="REMOTE",
    help="Work on this remote instead: hf://..., s3://..., gs://..., az://... or a folder.",
)
ids = click.argument("ids", metavar="[ID]...", nargs=-1)

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
cache_dir = click.option(
    "--cache-dir",
    type=PATH,
    metavar="DIR",
    callback=_inherited_cache_dir,
    help="The cache. Default: WARMPIPE_CACHE_DIR, else the user's cache folder.",
)


def lock(purpose: str, *, multiple: bool = False) -> Callable[[Command], Command]:
    return click.option("--lock", type=PATH, metavar="FILE", multiple=multiple, help=purpose)


def common(command: Command) -> Command:
    return _json(cache_dir(command))
