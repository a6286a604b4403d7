"""An entry, as users see it."""

from datetime import datetime
from typing import Self

import msgspec

from warmpipe.keys.manifest import Manifest
from warmpipe.keys.matching import describe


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

    @classmethod
    def from_manifest(
        cls, manifest: Manifest, last_used: datetime | None = None, pinned: bool = False
    ) -> Self:
        key = manifest.key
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
            peft_version=key.module.libraries.get("peft"),
            content=manifest.content,
            dynamic=key.call.dynamic,
            **({} if key.call.dynamic else manifest.sizes),
        )

    @property
    def purpose(self) -> str:
        """The sizes that it serves, in a few words. Where pixels are not known, the main shape."""
        if self.dynamic:
            return "many sizes"
        if not (self.width and self.height):
            shapes = [
                (text.count(","), name in ("sample", "hidden_states"), text[text.find("[") :])
                for name, text in self.inputs.items()
            ]
            return max(shapes)[2].replace(" ", "") if shapes else ""
        frames = f" {self.frames}f" if self.frames else ""
        return f"{self.width}x{self.height}{frames}" + (f" b{self.batch}" if self.batch else "")

    def __hash__(self) -> int:
        return hash(self.id)
