"""Keeps the Triton IR of each cubin that any process compiles, for those that will launch it."""

import os
import tempfile
from pathlib import Path

from triton.runtime.cache import FileCacheManager

from cuda_stand_in import cubins


class KeepingIR(FileCacheManager):
    def put_group(self, filename: str, group: dict[str, str]) -> str:
        files = {Path(name).suffix: Path(path) for name, path in group.items()}
        if ".cubin" in files:
            target = cubins.ir_file(files[".cubin"].read_bytes())
            with tempfile.NamedTemporaryFile(dir=target.parent, delete=False) as staged:
                staged.write(files[".ttir"].read_bytes())
            os.replace(staged.name, target)
        return super().put_group(filename, group)
