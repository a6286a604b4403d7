"""What `lint-imports` can't see of the source's layout."""

import ast
import re
from collections import Counter
from pathlib import Path

import warmpipe

SOURCE = Path(warmpipe.__file__).parent
FILES = [path for path in SOURCE.rglob("*.py") if path.name != "__init__.py"]


def test_the_graph_package_names_no_model_library():
    libraries = re.compile("diffusers|peft|accelerate|transformers|_hf_|huggingface")
    inside = [path for path in FILES if SOURCE / "graph" in path.parents]
    assert len(inside) > 20
    assert [path.name for path in inside if libraries.search(path.read_text())] == []


def test_no_two_files_or_public_classes_share_a_name():
    nodes = (node for path in FILES for node in ast.parse(path.read_text()).body)
    classes = [node.name for node in nodes if isinstance(node, ast.ClassDef)]
    names = Counter([*(path.name for path in FILES), *(name for name in classes if name[0] != "_")])
    assert [name for name, count in names.items() if count > 1] == []
