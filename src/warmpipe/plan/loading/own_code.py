"""Keeps a model from running Python of its own while it loads. A builder has the signing key.

diffusers 0.35 runs such files unasked, and imports any library that an index names. One look at
the index would not do: a component may be a pipeline with its own index, a README may name a
further pipeline, and a file called `None.py` runs although nothing names it. So the checks are in
the two functions that all of those go through.
"""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

from warmpipe.errors import UsageError
from warmpipe.keys.explain import quoted

_LIBRARIES = ("diffusers", "transformers")
_FETCHERS = ("diffusers.utils.dynamic_modules_utils", "transformers.dynamic_module_utils")


@contextlib.contextmanager
def refused(model: str) -> Iterator[None]:
    """Makes diffusers and transformers raise `UsageError` before they import what a model names."""
    from diffusers import ConfigMixin

    load_config = vars(ConfigMixin)["load_config"].__func__

    def checked_config(cls: Any, *args: Any, **kwargs: Any) -> Any:
        found = load_config(cls, *args, **kwargs)
        config = found[0] if isinstance(found, tuple) else found
        if cause := _code_named_in(config, cls):
            raise _refusal(model, cause)
        return found

    def refuse_file(folder: object, module_file: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise _refusal(model, f"it brings the Python file {quoted(module_file)}")

    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(ConfigMixin, "load_config", classmethod(checked_config)))
        for name in _FETCHERS:
            if importlib.util.find_spec(name.partition(".")[0]):
                fetcher = importlib.import_module(name)
                stack.enter_context(patch.object(fetcher, "get_cached_module_file", refuse_file))
        yield


def _code_named_in(config: dict[str, Any], cls: Any) -> str | None:
    """Says what unknown code a config asks for, if any. `cls` is the class that has read it."""
    file = str(cls.config_name)
    is_index = file.endswith("model_index.json")
    has_own_class = is_index and isinstance(config.get("_class_name"), list)
    if has_own_class or cls.__name__ in (config.get("auto_map") or ()):
        return f"its {file} names a class of its own"
    if not is_index:
        return None
    for component, entry in config.items():
        if component.startswith("_") or not isinstance(entry, list):
            continue
        for library in _libraries(entry):
            if isinstance(library, str) and not _is_known(library):
                return f"its {file} takes {quoted(component)} from {quoted(library)}"
    return None


def _libraries(entry: list[Any]) -> list[Any]:
    """The libraries in `[library, class]`, or in a modular `[library, class, how to load it]`."""
    if len(entry) == 2:
        return entry[:1]
    if len(entry) == 3 and isinstance(entry[2], dict):
        type_hint = list(entry[2].get("type_hint") or ())
        return entry[:1] + type_hint[:1]
    return []


def _is_known(library: str) -> bool:
    """An index names a pipeline's own models, such as a safety checker, by that one's package."""
    import diffusers.pipelines

    package = getattr(diffusers.pipelines, library, None)
    return library in _LIBRARIES or isinstance(package, ModuleType)


def _refusal(model: str, cause: str) -> UsageError:
    return UsageError(
        f"can't load {model}: {cause}, and warmpipe runs no code that you did not name. "
        "If you trust this model, load it in a factory."
    )
