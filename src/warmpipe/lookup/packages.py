"""Finds the package that is behind a changed reading: one that is missing here, or is new."""

import importlib.util
import sys
from collections.abc import Iterable

from warmpipe.errors import Difference
from warmpipe.keys import conditions
from warmpipe.keys.explain import INSTALLED, NOT_INSTALLED
from warmpipe.keys.matching import is_reading


def with_packages(found: Iterable[Difference]) -> list[Difference]:
    """Replaces the readings that a package explains with one difference, which comes first."""
    packages, others = [], []
    for difference in found:
        package = _package_behind(difference.field) if is_reading(difference) else None
        if package is None:
            others.append(difference)
        elif package not in packages:
            packages.append(package)
    return packages + others


def _package_behind(reading: str) -> Difference | None:
    if reading.startswith(conditions.ENVIRONMENT):
        return None
    module = reading.removeprefix(conditions.CODE).removeprefix(conditions.VALUE).partition(":")[0]
    is_peft_flag = reading.endswith(conditions.PEFT_FLAG)
    needed = ["peft", "transformers"] if is_peft_flag else [module.partition(".")[0]]
    for name in needed:
        if name.isidentifier() and not _is_installed(name):
            return Difference(name, INSTALLED, NOT_INSTALLED)
    if is_peft_flag and getattr(sys.modules.get(module), "USE_PEFT_BACKEND", False):
        return Difference("peft", NOT_INSTALLED, INSTALLED)
    return None


def _is_installed(package: str) -> bool:
    """It imports nothing, since the name comes from a manifest."""
    return sys.modules.get(package) is not None or importlib.util.find_spec(package) is not None
