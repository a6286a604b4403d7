"""Finds the small models and inputs that a diffusers checkout's own tests define."""

import contextlib
import copy
import importlib
import importlib.util
import random
import re
import sys
from collections import defaultdict
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import numpy
import torch

_OLDER_STYLE = "prepare_init_args_and_inputs_for_common"
_LARGE_INPUT = 100_000
_UNUSED_HERE = ("datasets", "parameterized", "requests_mock")
"""Packages that the files import for tests that are not run."""


class Case:
    """One test class's model. Every model that it makes has the same weights."""

    def __init__(self, tester):
        self.tester = tester
        _seed(0)
        if hasattr(tester, "get_init_dict"):
            self._config, self._inputs = tester.get_init_dict(), tester.get_dummy_inputs()
        else:
            self._config, self._inputs = getattr(tester, _OLDER_STYLE)()
        if len(self._inputs) == 1 and torch.is_tensor(sample := self._inputs.get("sample")):
            # One VAE's test is of full size. Only a lone input is sure to start with its batch.
            self._inputs = {"sample": sample[:1] if sample.numel() > _LARGE_INPUT else sample}

    def model(self):
        _seed(0)
        torch.use_deterministic_algorithms(True)  # So that `torch.empty` gives NaN.
        try:
            model = self.tester.model_class(**copy.deepcopy(self._config))
        finally:
            torch.use_deterministic_algorithms(False)
        with torch.no_grad():
            for weight in model.parameters():
                # A layer that starts at zero would hide all that comes before it.
                if not weight.any() or weight.isnan().any():
                    weight.normal_(std=0.1)
        return model.eval()

    def call(self, model, step):
        """The output and the arguments, which the model may change. Each step has other values."""
        _seed(step)
        arguments = _varied(copy.deepcopy(self._inputs)) if step else copy.deepcopy(self._inputs)
        with torch.no_grad():
            return model(**arguments), arguments


def testers(checkout: Path):
    """The test classes of each model class by its name, and the files that don't import."""
    sys.path.insert(0, str(checkout))
    _supply_missing_names()
    importlib.import_module("tests.testing_utils")  # It looks for packages: before any stand-in.
    found, broken = defaultdict(list), {}
    for path in sorted((checkout / "tests" / "models").rglob("test_*.py")):
        if not re.search(f"get_init_dict|{_OLDER_STYLE}", path.read_text()):
            continue
        name = ".".join(path.relative_to(checkout).with_suffix("").parts)
        try:
            with _importing_tests():
                module = importlib.import_module(name)
        except Exception as error:
            broken[path.name] = f"{type(error).__name__}: {error}"
            continue
        for cls in vars(module).values():
            if isinstance(cls, type) and cls.__module__ == name and (tester := _tester(cls)):
                found[tester.model_class.__name__].append(tester)
    return dict(sorted(found.items())), broken


def _tester(cls):
    if not (hasattr(cls, "get_init_dict") or hasattr(cls, _OLDER_STYLE)):
        return None
    try:
        tester = cls()
        return tester if issubclass(tester.model_class, torch.nn.Module) else None
    except (AttributeError, NotImplementedError, TypeError):  # A base, or a test of a block.
        return None


def _supply_missing_names():
    """Lets the tests of another release import: a library that they ask about is absent."""
    from diffusers import utils

    def absent(name):
        if not re.fullmatch(r"is_\w+_(available|version)", name):
            raise AttributeError(name)
        return lambda *_: False

    for module in (utils, utils.import_utils):
        vars(module).setdefault("__getattr__", absent)


@contextlib.contextmanager
def _importing_tests():
    """Stands in for unused packages, and undoes the determinism that most of the files turn on."""
    missing = [name for name in _UNUSED_HERE if importlib.util.find_spec(name) is None]
    for name in missing:
        sys.modules[name] = mock.MagicMock(__spec__=ModuleSpec(name, None))
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    try:
        yield
    finally:
        for name in missing:
            del sys.modules[name]
        torch.use_deterministic_algorithms(False)
        cudnn.deterministic, cudnn.benchmark = before


def _seed(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def _varied(value):
    """Shrinks each value by chance. Whole numbers may be masks, sizes or positions, and stay."""
    if isinstance(value, dict):
        return {name: _varied(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_varied, value))
    if torch.is_tensor(value) and value.is_floating_point() and value.frac().any():
        return value * torch.empty_like(value).uniform_(0.5, 1)
    return value
