"""Stand-in entries, for testing the store and the remotes without torch."""

from msgspec.structs import replace

from warmpipe.keys import package
from warmpipe.keys.encoding import canonical, sha256
from warmpipe.keys.key import CallKey, Key, MachineKey, ModelKey, ModuleKey, TensorKey
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.recipe import FINGERPRINT_VERSION, RecipeKey

CPU = MachineKey("2.13.0+cpu", "cpu", "linux-x86_64", "x86-64-v3", "glibc 2.36", "libstdc++ 6.0.30")


def make_structure(dtype="float32", padding_mode="zeros"):
    return canonical({"conv.padding_mode": repr(padding_mode), "conv.weight dtype": dtype})


def make_key(
    *,
    revision="r1",
    component="unet",
    force_upcast=None,
    class_name="diffusers.UNet2DModel",
    dtype="float32",
    padding_mode="zeros",
    shape=(1, 4, 8, 8),
    conditions=(),
    libraries=(),
    **machine,
):
    structure = sha256(make_structure(dtype, padding_mode))
    return Key(
        ModelKey(revision, component, force_upcast),
        ModuleKey(class_name, {"diffusers": "0.43.0", **dict(libraries)}, dtype, structure),
        CallKey({"sample": TensorKey([dtype], list(shape), "cpu")}, {}, {}, list(conditions)),
        replace(CPU, **machine),
        RecipeKey(FINGERPRINT_VERSION, {}),
    )


def make_entry(*, model="acme/tiny", payload=None, **fields):
    """A manifest and its blobs. Revisions of one graph share their blobs, as adopted ones do."""
    key = make_key(**fields)
    library = key.with_revision("").id.encode() if payload is None else payload
    blobs = {
        "package": package.pack({"model/data/aotinductor/model/graph.wrapper.so": library}),
        "interface": b"{}",
        "structure": make_structure(key.module.dtype, fields.get("padding_mode", "zeros")),
    }
    return Manifest.create(key, blobs, model=model, build_seconds=30), blobs
