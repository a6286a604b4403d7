"""Help that lists commands and options under headings."""

from collections.abc import Mapping, Sequence
from typing import Any

import click


class GroupInSections(click.Group):
    """A group that has the commands of its `sections`, and lists them in that order."""

    def __init__(self, *, sections: Mapping[str, Sequence[click.Command]], **options: Any) -> None:
        commands = [command for section in sections.values() for command in section]
        super().__init__(commands=commands, **options)
        self._sections = sections

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, commands in self._sections.items():
            rows = [(f"{c.name:{width}}", c.get_short_help_str(formatter.width)) for c in commands]
            with formatter.section(heading):
                formatter.write_dl(rows)


class CommandInSections(click.Command):
    """A command whose `sections` name its options. Any others are listed last."""

    def __init__(self, *, sections: Mapping[str, Sequence[str]], **options: Any) -> None:
        super().__init__(**options)
        self._sections = sections

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        records = ((each.opts[-1], each.get_help_record(ctx)) for each in options)
        rows = {name: record for name, record in records if record}
        for heading, names in self._sections.items():
            with formatter.section(heading):
                formatter.write_dl([rows.pop(name) for name in names])
        with formatter.section("Other options"):
            formatter.write_dl([*rows.values()])
