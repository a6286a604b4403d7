"""Options that several commands take."""

from collections.abc import Callable
from pathlib import Path

import click

Command = Callable[..., None]

PATH = click.Path(path_type=Path, readable=False)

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
