"""Starts to fetch a model's graphs from the remotes, ahead of its first call."""

import os
from collections.abc import Iterable
from contextlib import suppress

import torch

from warmpipe.errors import WarmpipeError
from warmpipe.graph.device.machine import machine_key
from warmpipe.lookup import Caches


def start(caches: Caches, models: Iterable[str]) -> None:
    """Returns at once. `models` are the names that entries are labelled with."""
    if caches.remotes and not caches.store.read_only:
        from warmpipe.remote.sync import prefetch  # Most starts do not need it.

        with suppress(WarmpipeError):  # The first call says why this machine runs no graph.
            cpu = machine_key(torch.device("cpu"))
            for model in dict.fromkeys(models):
                prefetch.start(caches.store, caches.remotes, model, cpu)


def before_loading(caches: Caches, model: str) -> None:
    """The same, for a Hub id, a folder or a file whose weights are yet to be loaded."""
    path = os.path.abspath(os.path.expanduser(model))
    start(caches, [os.path.basename(path) if os.path.exists(path) else model])
