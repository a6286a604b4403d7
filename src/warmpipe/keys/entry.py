"""An entry, as users see it."""

from datetime import datetime
from typing import Self

import msgspec

from warmpipe.keys.key import CallKey
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.matching import describe

_SAMPLES = ("sample", "hidden_states")


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """One cached graph. These are the fields of `cachectl list --json`."""

    id: str
    model: str
    revision: str
    component: str
    dtype: str
    inputs: dict[str, str]
    """Each tensor argument, as in `{"sample": "float16 [2, 4, 64, 64]"}`."""
    torch_version: str
    force_upcast: bool | None
    device: str
    size_bytes: int
    """The total size of its blobs. Other entries may share them."""
    created: datetime
    last_used: datetime
    pinned: bool
    mode: str = "default"
    """`max-autotune` for a tuned graph."""
    diffusers_version: str | None = None
    peft_version: str | None = None
    """A library's version is `None` if the graph has none of that library's code."""
    content: str = ""
    """The digest of its key and its blobs, by which a lock file names this build of the graph."""
    dynamic: bool = False
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    batch: int | None = None
    """These four are of the pipeline's call that an exact graph was built for, where known."""
    guidance: bool | None = None
    """Whether classifier-free guidance has doubled that batch, where the batch is known."""
    lora: str | None = None
    """For a module with adapters, a tag that differs with their number, ranks and targets."""

    @classmethod
    def from_manifest(
        cls, manifest: Manifest, last_used: datetime | None = None, pinned: bool = False
    ) -> Self:
        key = manifest.key
        is_dynamic = key.call.dynamic
        sizes = {} if is_dynamic else manifest.sizes
        peft_version = key.module.libraries.get("peft")
        return cls(
            id=manifest.id,
            model=manifest.model,
            revision=key.model.revision,
            component=key.model.component,
            dtype=key.module.dtype,
            inputs={name: describe(tensor) for name, tensor in key.call.tensors.items()},
            torch_version=key.machine.torch_version,
            force_upcast=key.model.force_upcast,
            device=key.machine.device,
            size_bytes=manifest.size_bytes,
            created=manifest.created,
            last_used=last_used or manifest.created,
            pinned=pinned,
            mode=key.recipe.mode,
            diffusers_version=key.module.libraries.get("diffusers"),
            peft_version=peft_version,
            content=manifest.content,
            dynamic=is_dynamic,
            guidance=_is_doubled(key.call, sizes["batch"]) if "batch" in sizes else None,
            lora=key.module.structure[:4] if peft_version else None,
            **sizes,
        )

    @property
    def purpose(self) -> str:
        """The sizes that it serves, in a few words. Where pixels are not known, the main shape."""
        if self.dynamic:
            return "many sizes"
        if not (self.width and self.height):
            return self.main_shape
        frames = f" {self.frames}f" if self.frames else ""
        return f"{self.width}x{self.height}{frames}" + (f" b{self.batch}" if self.batch else "")

    @property
    def main_shape(self) -> str:
        """The shape of the input that has the most axes, such as `[2,4,64,64]`."""
        shapes = [
            (text.count(","), name in _SAMPLES, text[text.find("[") :])
            for name, text in self.inputs.items()
        ]
        return max(shapes)[2].replace(" ", "") if shapes else ""

    def __hash__(self) -> int:
        return hash(self.id)


def _is_doubled(call: CallKey, batch: int) -> bool:
    """Whether the main input has twice the batch that the pipeline was asked for."""
    shapes = [
        (name in _SAMPLES, len(each.shape), each.shape) for name, each in call.tensors.items()
    ]
    return bool(shapes) and max(shapes)[2][:1] == [2 * batch]
