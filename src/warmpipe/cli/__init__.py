"""The `cachectl` command. Only this package prints or exits."""

from warmpipe.cli.app import main

__all__ = ["main"]
