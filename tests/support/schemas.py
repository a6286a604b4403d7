"""Holds the files of a cache to the JSON Schemas in cache_schema/."""

import contextlib
import json
from pathlib import Path

from jsonschema import Draft202012Validator
from referencing import Registry, Resource

SCHEMAS = Path(__file__).parents[2] / "cache_schema/v1"

_FILES = {
    "manifest": "entries/*/*/*/*.json",
    "failure": "failures/*/*/*/*.json",
    "lease": "locks/*/*.lease",
    "stats": "stats/*.json",
    "calls": "calls/*.json",
    "misses": "misses/*.json",
    "records": "records/*.json",
    "usage": "usage.json",
}


def validator(kind):
    schemas = {path.name: json.loads(path.read_text()) for path in SCHEMAS.glob("*.schema.json")}
    resources = [(name, Resource.from_contents(schema)) for name, schema in schemas.items()]
    schema = schemas[f"{kind}.schema.json"]
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema, registry=Registry().with_resources(resources))


def validate_cache(root):
    """Raises for a file that breaks its schema. Returns the kinds of file that it saw."""
    seen = set()
    for kind, pattern in _FILES.items():
        check = validator(kind)
        for path in Path(root, "v1").glob(pattern):
            with contextlib.suppress(FileNotFoundError):  # Another worker may be using the cache.
                check.validate(json.loads(path.read_bytes()))
                seen.add(kind)
    return seen
