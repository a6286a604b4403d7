"""Inductor's options have one source, and the key follows it."""

import pytest

from support import scripts
from warmpipe.keys.recipe import SHORTCUTS, recipe_for


def test_what_a_default_key_stands_for():
    """Released graphs were built with these. Another value needs a place in the key."""
    assert recipe_for("default").inductor_options() == {
        "aot_inductor.package": True,
        "emulate_precision_casts": True,
        "joint_graph_constant_folding": False,
        "pattern_matcher": False,
        "cpp.enable_unsafe_math_opt_flag": False,
        "cpp.dynamic_threads": True,
        "cpp.threads": 32,
        "cpp.min_chunk_size": 32,
        "max_autotune": False,
        "coordinate_descent_tuning": False,
    }


def test_each_option_that_tuning_changes_is_in_the_key():
    plain, tuned = recipe_for("default"), recipe_for("max-autotune")
    changed = dict(tuned.inductor_options().items() - plain.inductor_options().items())
    assert changed.keys() == tuned.options.keys() - plain.options.keys() != set()
    assert SHORTCUTS.keys().isdisjoint(tuned.inductor_options())


@pytest.mark.compiles
def test_an_option_that_results_depend_on_is_never_skipped(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'warmpipe.graph.compiler.worker' in sys.orig_argv:\n"
        "    from torch._inductor import config\n"
        "    del config._config['emulate_precision_casts']\n"
    )
    script = """
        from support.modules import inputs, net
        sys.path.insert(0, sys.argv[1])
        cache = warmpipe.Cache(sys.argv[1] + "/cache")
        try:
            cache.compile(net(), inputs())
        except warmpipe.CompileError as error:
            report(error=str(error), entries=len(cache.entries()))
    """
    ran = scripts.run(script, tmp_path)
    assert "lacks the Inductor option emulate_precision_casts" in ran["error"]
    assert ran["entries"] == 0
