"""Has every pipeline attached. `cachectl run` puts this folder first in `PYTHONPATH`.

Each Python process of the program imports this file as it starts. So it must be quick, and it must
work in a Python that lacks warmpipe. It does nothing more until diffusers' pipelines are imported.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# By module: the base class of pipelines, and the method through which one gets its models.
PIPELINES = {
    "diffusers.pipelines.pipeline_utils": ("DiffusionPipeline", "register_modules"),
    "diffusers.modular_pipelines.modular_pipeline": ("ModularPipeline", "register_components"),
}


class ImportWatch:
    """Finds those modules through the other finders, and patches each once it has run."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in PIPELINES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: "Any") -> None:
                execute(module)
                if module.__name__ == name:
                    patch(getattr(module, PIPELINES[name][0]), PIPELINES[name][1])

            spec.loader.exec_module = execute_and_patch
        return spec


def patch(cls: type, method: str) -> None:
    try:
        import warmpipe
        from warmpipe.serving import automatic
    except ImportError as error:
        message = (
            f"cachectl run: {sys.executable} attaches nothing: {error}. Install warmpipe there."
        )
        print(message, file=sys.stderr)
    else:
        automatic.attach_after(cls, method, lambda pipe: warmpipe.attach(pipe))


def import_hidden_namesake() -> None:
    """Imports the `sitecustomize` that this one hides, such as the system's or a tracer's."""
    folder, this = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != folder]
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, ImportWatch())
    import_hidden_namesake()
