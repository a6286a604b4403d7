"""What `lint-imports` can't see of the source's layout."""

import re
from pathlib import Path

import warmpipe

SOURCE = Path(warmpipe.__file__).parent
FILES = [path for path in SOURCE.rglob("*.py") if path.name != "__init__.py"]


def test_the_graph_package_names_no_model_library():
    libraries = re.compile("diffusers|peft|accelerate|transformers|_hf_|huggingface")
    inside = [path for path in FILES if SOURCE / "graph" in path.parents]
    assert len(inside) > 20
    assert [path.name for path in inside if libraries.search(path.read_text())] == []
