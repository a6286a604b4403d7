"""Options that several commands take."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click
from click.shell_completion import CompletionItem

from warmpipe.cache import listed
from warmpipe.errors import WarmpipeError
from warmpipe.keys.entry import Entry
from warmpipe.keys.explain import printable
from warmpipe.store import Store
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


def _none_unless_given(context: click.Context, _: click.Parameter, given: object) -> object:
    """Without the option, its setting applies."""
    return given or None


def _listed(context: click.Context) -> list[Entry]:
    given = context.params.get("cache_dir") or context.find_root().params.get("cache_dir")
    with suppress(WarmpipeError, OSError):  # A completion must print no error.
        return [entry for entry, _ in listed(Store.open(given), None)]
    return []


def complete_ids(context: click.Context, _: click.Parameter, start: str) -> list[CompletionItem]:
    return [
        CompletionItem(
            entry.id[: max(8, len(start))], help=printable(f"{entry.model} {entry.component}")
        )
        for entry in _listed(context)
        if entry.id.startswith(start)
    ]


def complete_models(context: click.Context, _: click.Parameter, start: str) -> list[CompletionItem]:
    """The models in the cache. If none fits, the shell completes a path."""
    names = {entry.model for entry in _listed(context) if entry.model.startswith(start)}
    return [*map(CompletionItem, sorted(map(printable, names)))] or [CompletionItem(start, "file")]


def complete_ids_and_models(
    context: click.Context, option: click.Parameter, start: str
) -> list[CompletionItem]:
    models = complete_models(context, option, start)
    return [
        *complete_ids(context, option, start),
        *(each for each in models if each.type == "plain"),
    ]


def _complete_filters(context: click.Context, option: click.Parameter, start: str) -> list[str]:
    field, equals, name = start.partition("=")
    models = complete_models(context, option, name) if field == "model" and equals else []
    return [f"model={each.value}" for each in models if each.type == "plain"]


PATH = _Path()

filters = click.option(
    "--filter",
    "-f",
    "filters",
    metavar="TEST",
    multiple=True,
    shell_complete=_complete_filters,
    help="Only entries that pass, such as dtype=float16, 'model=acme/*', width=1024, 'size>10MB', "
    "'last_used>30d' or 'torch_version<2.13'. Repeatable.",
)
dry_run = click.option("--dry-run", is_flag=True, help="Say what would happen; change nothing.")
remote = click.option(
    "--remote",
    metavar="REMOTE",
    help="Work on this remote instead: hf://..., s3://..., gs://..., az://... or a folder.",
)
ids = click.argument("ids", metavar="[ID]...", nargs=-1, shell_complete=complete_ids)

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


def trust(things: str, risk: str) -> Callable[[Command], Command]:
    """The options that say whose `things` to take. Each is `None` unless it is given."""
    keys = click.option(
        "--trust-key",
        "trust_keys",
        metavar="KEY",
        multiple=True,
        callback=_none_unless_given,
        help=f"Take {things} signed by this public key, as a file or as text. Repeatable. "
        "Default: WARMPIPE_TRUST_KEYS.",
    )
    unsigned = click.option(
        "--trust-unsigned",
        is_flag=True,
        callback=_none_unless_given,
        help=f"Take {risk} from anyone who can write to the remote.",
    )
    return lambda command: keys(unsigned(command))


def common(command: Command) -> Command:
    return _json(cache_dir(command))
