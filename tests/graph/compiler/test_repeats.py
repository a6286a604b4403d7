"""Equal blocks of one graph are compiled once, and nothing else is taken for equal."""

import pytest
import torch

from support import scripts
from support.repeats import Collecting, Copying, blocks_spared, chain, chain_inputs
from support.twins import Twins
from warmpipe.graph.compiler import client


def twins(folder, make=chain, **options):
    def run(module, rows=6):
        return module(*chain_inputs(rows))

    return Twins(make, run, cache_dir=folder, **options)


@pytest.mark.compiles
@pytest.mark.parametrize("dynamic", [False, True])
def test_equal_blocks_share_their_code_and_not_their_weights(tmp_path, dynamic):
    pair = twins(tmp_path, dynamic=dynamic)
    with blocks_spared() as spared:
        pair.agree()
    assert spared == [3]
    pair.do(lambda module: module.blocks[3].table.weight.neg_())
    pair.same_graph()
    if dynamic:
        pair.same_graph(rows=9)
    hidden, labels = chain_inputs()
    with pytest.raises(IndexError):
        pair.target(hidden, labels - 1)


@pytest.mark.compiles
def test_blocks_whose_results_the_compiler_merges_are_not_shared(tmp_path, monkeypatch):
    def make():
        torch.manual_seed(0)
        return Collecting([Copying(), Copying()]).eval()

    client._keeper.stop()
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")  # It must not turn the compiler's checks off.
    with blocks_spared() as spared:
        twins(tmp_path, make).agree()
    assert spared == [0]


def test_what_is_taken_for_equal():
    """In a process of its own, since sharing patches torch."""
    script = """
        import io
        import torch
        from support.keys import Watcher
        from support.repeats import Wrapper, chain, chain_inputs
        from warmpipe.graph.torch_compat import torch_versions
        from warmpipe.graph.compiler.patches import repeats
        from warmpipe.graph.tracing.export import export

        def spared(module):
            exported = export(Watcher(module, *chain_inputs()).call(), dynamic=False, lift=False)
            program = torch.export.load(io.BytesIO(exported.program))
            return repeats.share(torch_versions.unguarded_module(program))

        turned, narrow = chain([1.0] * 3), chain([1.0] * 3)
        weight = turned.blocks[1].layers[0].weight
        weight.data = weight.data.t()
        narrow.blocks[1].table.half()
        wrapped, alone = chain([1.0] * 3), chain([1.0])
        wrapped.blocks[1], alone.blocks[0] = Wrapper(wrapped.blocks[1]), Wrapper(alone.blocks[0])
        with torch.no_grad():
            report(
                wrapped=spared(wrapped),
                alone=spared(alone),
                equal=spared(chain([1.0] * 3)),
                constants=spared(chain([0.0, -0.0, 1e-30])),
                strides=spared(turned),
                dtypes=spared(narrow),
                writing=spared(chain([1.0] * 3, ending=lambda new, given: given.add_(new) * 2)),
                aliasing=spared(chain([1.0] * 3, ending=lambda new, given: given.add_(new))),
            )
    """
    expected = {"equal": 2, "constants": 0, "strides": 1, "dtypes": 1, "writing": 0, "aliasing": 0}
    assert scripts.run(script) == expected | {"wrapped": 2, "alone": 0, "log": ""}


@pytest.mark.compiles
def test_blocks_are_compiled_apart_where_sharing_them_fails_or_is_wrong(tmp_path, monkeypatch):
    """The child reads `sitecustomize`. Its first graph fails, and its second drops a block."""
    (tmp_path / "sitecustomize.py").write_text(
        "from warmpipe.graph.compiler.patches import repeats\n"
        "share, faults = repeats.share, ['wrong', 'fails']\n"
        "def faulty(program):\n"
        "    spared, fault = share(program), faults.pop()\n"
        "    assert fault != 'fails'\n"
        "    call = next(n for n in program.graph.nodes if n.target is repeats._invoke)\n"
        "    next(iter(call.users)).replace_all_uses_with(call.all_input_nodes[3])\n"
        "    program.recompile()\n"
        "    return spared\n"
        "repeats.share = faulty\n"
    )
    client._keeper.stop()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("WARMPIPE_TMPDIR", str(tmp_path))
    try:
        with blocks_spared() as spared:
            for name in ("fails", "wrong"):
                twins(tmp_path / name, lambda: chain([1.0, 1.0])).agree()
    finally:
        client._keeper.stop()
    assert spared == [0, 1, 0]
