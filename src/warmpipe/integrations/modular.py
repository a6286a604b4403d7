"""What differs for a `ModularPipeline`, which gets its components late and takes `**kwargs`."""

import inspect
import sys
from typing import Any

_MODULE = "diffusers.modular_pipelines.modular_pipeline"


def base_class() -> Any:
    """`ModularPipeline`, or `None` if the program has not imported it."""
    return getattr(sys.modules.get(_MODULE), "ModularPipeline", None)


def is_modular(target: object) -> bool:
    return (base := base_class()) is not None and isinstance(target, base)


def awaited(target: Any) -> list[str]:
    """The names of the components that a modular pipeline has not loaded yet."""
    return [*target.null_component_names] if is_modular(target) else []


def signature_of(pipe: Any) -> inspect.Signature:
    """The signature of any pipeline's call. A modular one's is made from its blocks' inputs."""
    signature = inspect.signature(pipe.__call__)
    if not is_modular(pipe):
        return signature
    *own, rest = signature.parameters.values()
    inputs = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in pipe.default_call_parameters.items()
        if name and name not in signature.parameters
    ]
    return signature.replace(parameters=[*own, *inputs, rest])
