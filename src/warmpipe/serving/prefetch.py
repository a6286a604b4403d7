"""Starts to fetch a model's graphs from the remotes, ahead of its first call."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from warmpipe.errors import WarmpipeError
from warmpipe.graph.device.machine import machine_key
from warmpipe.integrations import components
from warmpipe.integrations.origin import origin_of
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
    """The same, for a Hub id or a folder whose weights are yet to be loaded."""
    folder = os.path.abspath(os.path.expanduser(model))
    start(caches, [os.path.basename(folder) if os.path.isdir(folder) else model])


def model_names(target: Any, names: Sequence[str] | None) -> Iterator[str]:
    for component in components.find(target, names):
        yield origin_of(component.model, "any", target).name  # With a revision, no weight is read.
