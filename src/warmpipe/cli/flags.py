"""Options that several commands take."""

from collections.abc import Callable
from pathlib import Path

import click

from warmpipe.system import settings

Command = Callable[..., None]


class _Path(click.Path):
    """A path, read as the library reads one. Click's class gives it shell completion."""

    def convert(
        self, value: settings.PathLike, param: click.Parameter | None, ctx: click.Context | None
    ) -> Path:
        return settings.path(value, param.opts[0] if param else "the path")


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
ids = click.argument("ids", metavar="ID...", nargs=-1, required=True)

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_cache_dir = click.option(
    "--cache-dir",
    type=PATH,
    metavar="DIR",
    help="The cache. Default: WARMPIPE_CACHE_DIR, else the user's cache folder.",
)


def common(command: Command) -> Command:
    return _json(_cache_dir(command))
