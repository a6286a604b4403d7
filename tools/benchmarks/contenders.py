"""The ways of starting a model. Each returns what to call, and may keep files in `kept`."""

from collections.abc import Callable
from typing import NamedTuple

import torch


def plain(module, args, kept):
    return module


def compiled(module, args, kept):
    return torch.compile(module)


def save_mega_cache(kept):
    (kept / "mega-cache").write_bytes(torch.compiler.save_cache_artifacts()[0])


def from_mega_cache(module, args, kept):
    torch.compiler.load_cache_artifacts((kept / "mega-cache").read_bytes())
    return torch.compile(module)


def step(module, *args):
    output = module(*args)
    return output if torch.is_tensor(output) else output[0]


def build_aot_function(module, args, kept):
    """Without guards: those of a diffusers model can't be saved."""
    torch._dynamo.config.enable_aot_compile = True
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    function = torch.compile(step, fullgraph=True, options=options).aot_compile(
        ((module, *args), {})
    )
    function.save_compiled_function(str(kept / "function"))
    return lambda *args: function(module, *args)


def from_aot_function(module, args, kept):
    with (kept / "function").open("rb") as file:
        function = torch.compiler.load_compiled_function(file)
    return lambda *args: function(module, *args)


def build_precompiled(module, args, kept):
    source, kernels = torch.compiler.precompile(step, module, *args)
    (kept / "precompiled").mkdir()
    (kept / "precompiled/source").write_text(source)
    (kept / "precompiled/kernels").write_bytes(kernels)
    return from_precompiled(module, args, kept)


def from_precompiled(module, args, kept):
    source, kernels = kept / "precompiled/source", kept / "precompiled/kernels"
    function = torch.compiler.precompile.load(source.read_text(), kernels.read_bytes())
    return lambda *args: function(module, *args)


class Step(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args):
        return step(self.module, *args)


def build_package(module, args, kept):
    program = torch.export.export(Step(module), args)
    torch._inductor.aoti_compile_and_package(program, package_path=str(kept / "model.pt2"))
    return from_package(module, args, kept)


def from_package(module, args, kept):
    import torch._inductor

    return torch._inductor.aoti_load_package(str(kept / "model.pt2"))


def attached(on_miss):
    def start(module, args, kept):
        import warmpipe

        cached = warmpipe.attach(module, cache_dir=kept / "warmpipe", on_miss=on_miss)

        def call(*args):
            output = module(*args)
            assert cached.stats.eager_calls == 0
            return output

        return call

    return start


class Contender(NamedTuple):
    start: Callable
    artifact: str | None = None
    """What a later start needs, under `kept`."""
    disk: str | None = None
    """The temporary folder, with Inductor's cache, under `kept`. `None` is a fresh machine's."""
    builds: bool = False
    """It starts without its artifact, and makes it."""
    slow: bool = False
    afterwards: Callable | None = None


_PRECOMPILE = {
    "precompile, cold": Contender(build_precompiled, "precompiled", "pre", builds=True, slow=True),
    "precompile, warm disk": Contender(from_precompiled, "precompiled", "pre"),
    "precompile, fresh machine": Contender(from_precompiled, "precompiled", slow=True),
}

CONTENDERS = {
    "eager": Contender(plain),
    "torch.compile, cold": Contender(
        compiled, "dynamo", "dynamo", builds=True, slow=True, afterwards=save_mega_cache
    ),
    "torch.compile, warm disk": Contender(compiled, "dynamo", "dynamo"),
    "Mega-Cache, fresh machine": Contender(from_mega_cache, "mega-cache", slow=True),
    "aot_compile, cold": Contender(build_aot_function, "function", "aot", builds=True, slow=True),
    "aot_compile, warm disk": Contender(from_aot_function, "function", "aot"),
    "aot_compile, fresh machine": Contender(from_aot_function, "function", slow=True),
    **(_PRECOMPILE if hasattr(torch.compiler, "precompile") else {}),
    "AOTInductor, cold": Contender(build_package, "model.pt2", "aoti", builds=True, slow=True),
    "aoti_load_package, warm disk": Contender(from_package, "model.pt2", "aoti"),
    "aoti_load_package, fresh machine": Contender(from_package, "model.pt2"),
    "warmpipe, cold": Contender(attached("compile"), "warmpipe", builds=True, slow=True),
    "warmpipe, fresh machine": Contender(attached("raise"), "warmpipe"),
}
