"""Weights that torchao, GGUF, bitsandbytes and quanto have quantized."""

import gc
import json
import weakref

import pytest
import torch
from torch import nn

import warmpipe
from support import quantized, scripts
from support.quantized import branches, denoise, hidden, load_flux
from support.twins import Twins, distance
from warmpipe.graph.call import CallDescriber
from warmpipe.graph.comparison.example import Example
from warmpipe.graph.errors import Unsupported
from warmpipe.graph.results import outputs
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.keys.key import ModelKey

MIXED = (
    *("int8", "float8", "int8 activations", "float8 activations"),
    *("Q4_0", "nf4", "llm.int8 outliers", "qint8"),
)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def flux_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flux")
    quantized.save_flux(folder, double=0, single=1)
    return folder


def run(module, **sizes):
    return module(hidden(**sizes))


def mixed(cache_dir, **options):
    twins = Twins(lambda: branches(*MIXED), run, cache_dir=cache_dir, revision="r", **options)
    twins.agree()
    return twins


def describe(module, describer=None, argument=None):
    describer = describer or CallDescriber(module, CONVENTIONS)
    arguments = (hidden() if argument is None else argument,)
    return describer.describe(ModelKey("r", "module", None), module.forward, arguments, {})


def facts(module):
    return json.loads(describe(module).fingerprint.structure)


@pytest.mark.compiles
def test_other_weights_of_the_same_schemes_share_the_graph(shared_cache):
    twins = mixed(shared_cache)
    for index in range(len(MIXED)):
        for module in (twins.plain, twins.target):
            module.layers[index] = branches(MIXED[index], seed=index + 1).layers[0]
        twins.same_graph()


@pytest.mark.compiles
def test_an_inner_tensor_that_is_replaced_or_written_to_is_used(shared_cache):
    twins = mixed(shared_cache)

    def replace(find, name):
        twins.do(lambda m: setattr(find(m.layers), name, getattr(find(m.layers), name) * 2))
        twins.same_graph()

    def innermost(state):
        """On a CPU with AVX-512 BF16, bitsandbytes folds the nested state into the outer one."""
        return state.state2 if state.nested else state

    replace(lambda layers: layers[0].weight, "scale")
    replace(lambda layers: innermost(layers[5].weight.quant_state), "absmax")
    replace(lambda layers: layers[6].state, "SCB")
    replace(lambda layers: layers[7].weight, "_scale")
    twins.do(lambda module: module.layers[1].weight.scale.mul_(2))
    twins.same_graph()
    for module in (twins.plain, twins.target):
        module.layers[4].weight.data = branches("Q4_0", seed=9).layers[0].weight.as_tensor()
    twins.same_graph()


@pytest.mark.compiles
def test_a_fresh_process_needs_no_compiler(shared_cache, flux_folder):
    mixed(shared_cache)
    Twins(lambda: load_flux(flux_folder, "gguf"), denoise, cache_dir=shared_cache).agree()
    script = f"""
        from support.quantized import branches, denoise, hidden, load_flux
        torch.set_grad_enabled(False)
        module, plain = branches(*{MIXED}, seed=3), branches(*{MIXED}, seed=3)
        cached = warmpipe.attach(module, cache_dir=sys.argv[1], revision="r", on_miss="raise")
        errors = [distance(module(hidden()), plain(hidden())) for _ in range(2)]
        model, plain = (load_flux(sys.argv[2], "gguf") for _ in range(2))
        flux = warmpipe.attach(model, cache_dir=sys.argv[1], on_miss="raise")
        errors.append(distance(denoise(model), denoise(plain)))
        report(cached, error=max(errors), flux=flux.stats.compiled_calls)
    """
    served = scripts.run(script, shared_cache, flux_folder, **scripts.NO_COMPILER)
    assert (served["compiled_calls"], served["flux"], served["eager_calls"]) == (2, 1, 0)
    assert served["error"] < 1e-4


@pytest.mark.compiles
def test_another_scheme_is_refused_by_name(shared_cache):
    mixed(shared_cache)
    module = branches(*(scheme.replace("Q4_0", "Q8_0") for scheme in MIXED))
    warmpipe.attach(module, cache_dir=shared_cache, revision="r", on_miss="raise")
    with pytest.raises(warmpipe.ArtifactMismatch, match=r"quantization +cached .*Q4_0.*Q8_0"):
        run(module)


def test_the_key_names_the_scheme_and_the_dtype_that_was_loaded():
    assert "quantization" not in facts(nn.Linear(64, 64).eval())
    names = {
        "int8": "Int8Tensor",
        "int8 activations": "Int8Tensor(int8 activations)",
        "Q8_0": "GGUFParameter(Q8_0)",
        "nf4": "Params4bit(nf4)",
        "qint8": "WeightQBytesTensor(qint8)",
    }
    for scheme, name in names.items():
        module = branches(scheme)
        assert facts(module)["quantization"] == name
        assert describe(module).request.key.module.dtype == "float32"


def test_how_a_model_came_to_be_quantized_leaves_its_layers_alike(flux_folder):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    loaded = load_flux(flux_folder, "Int8WeightOnlyConfig")
    changed = type(loaded).from_pretrained(flux_folder)
    quantize_(changed, Int8WeightOnlyConfig())
    assert facts(changed).items() <= facts(loaded).items()


def test_swapping_a_weight_as_offload_does_keeps_the_fingerprint_and_frees_the_old_one():
    module = branches("int8", "nf4")
    int8, state = module.layers[0].weight, module.layers[1].weight.quant_state
    torch.utils.swap_tensors(int8, int8.clone())  # The first swap leaves a note on the class.
    describer = CallDescriber(module, CONVENTIONS)
    fingerprint = describe(module, describer).fingerprint
    old = [weakref.ref(int8.qdata), weakref.ref(state.absmax)]
    torch.utils.swap_tensors(int8, int8.clone())
    state.absmax = state.absmax.clone()
    gc.collect()
    assert [reference() for reference in old] == [None, None]
    assert describe(module, describer).fingerprint is fingerprint
    assert any(weight is int8.qdata for weight in fingerprint.live_weights())


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers[0].weight.block_size.__setitem__(1, 32),
        lambda layers: setattr(layers[0].weight, "act_pre_scale", torch.ones(64)),
        lambda layers: setattr(layers[0].weight, "scale", layers[0].weight.scale.half()),
        lambda layers: setattr(layers[1].weight.quant_state, "quant_type", "fp4"),
        lambda layers: setattr(layers[2].state, "threshold", 3.0),
    ],
)
def test_a_change_inside_a_weight_changes_the_key(change):
    module = branches("int8", "nf4", "llm.int8")
    describer = CallDescriber(module, CONVENTIONS)
    before = describe(module, describer).request.key
    change(module.layers)
    assert describe(module, describer).request.key != before


def test_inner_tensors_that_stop_being_one_are_noticed():
    module = branches("int8", "int8")
    first, second = (layer.weight for layer in module.layers)
    second.scale = first.scale
    describer = CallDescriber(module, CONVENTIONS)
    tied = describe(module, describer).weights
    second.scale = first.scale * 2
    assert len(describe(module, describer).weights) == len(tied) + 1


def test_an_eager_call_leaves_the_key_of_bitsandbytes_layers_alone():
    module, plain = (branches("nf4", "llm.int8 outliers") for _ in range(2))
    for each in (module, plain):
        each.layers[0].compute_dtype = torch.bfloat16  # The first call casts the bias to it.
    before = describe(module).request.key
    assert torch.equal(run(module), run(plain))
    assert describe(module).request.key == describe(plain).request.key == before


def test_a_quantized_argument_is_refused():
    with pytest.raises(Unsupported, match="the argument input is quantized"):
        describe(nn.Identity().eval(), argument=branches("int8").layers[0].weight)


def test_only_quantized_activations_add_to_the_noise():
    def noise(scheme):
        with torch.no_grad():
            real = Example(describe(branches(scheme)), outputs.Node("tensor", 0), None)._real
            return distance(next(real._noisy_runs())[0], real.expected[0])

    assert max(map(noise, ("int8", "float8", "Q4_0", "qint8"))) < 1e-3
    assert min(map(noise, ("int8 activations", "float8 activations"))) > 1e-3


@pytest.mark.wide
@pytest.mark.compiles
@pytest.mark.parametrize("scheme", quantized.SCHEMES)
def test_each_scheme_with_dynamic_sizes(scheme, shared_cache):
    twins = Twins(lambda: branches(scheme), run, cache_dir=shared_cache, dynamic=True)
    twins.agree()
    twins.same_graph(batch=3, tokens=40)


@pytest.mark.wide
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("scheme", "dtype", "tolerance"),
    [
        ("Int8WeightOnlyConfig", torch.float32, 1e-4),
        ("Float8WeightOnlyConfig", torch.bfloat16, 2e-2),
        ("Int8DynamicActivationInt8WeightConfig", torch.float32, 2e-2),
        ("gguf", torch.bfloat16, 2e-2),
        ("quanto", torch.float32, 1e-4),
    ],
)
def test_a_model_that_is_quantized_as_it_is_loaded(scheme, dtype, tolerance, flux_folder, tmp_path):
    options = {"tolerance": tolerance, "cache_dir": tmp_path}
    twins = Twins(lambda: load_flux(flux_folder, scheme, dtype), denoise, **options)
    assert twins.agree(dtype=dtype).compiled_calls == 1
    script = f"""
        from support.quantized import denoise, load_flux
        model = load_flux(sys.argv[2], "{scheme}", {dtype})
        cached = warmpipe.attach(model, cache_dir=sys.argv[1], on_miss="raise")
        with torch.no_grad():
            denoise(model, dtype={dtype})
        report(cached)
    """
    assert scripts.run(script, tmp_path, flux_folder, **scripts.NO_COMPILER)["compiled_calls"] == 1


@pytest.mark.wide
@pytest.mark.compiles
@pytest.mark.parametrize("scheme", ["Int8WeightOnlyConfig", "gguf"])
def test_with_group_offload(scheme, shared_cache, tmp_path):
    quantized.save_flux(tmp_path, double=0, single=2)

    def make():
        model = load_flux(tmp_path, scheme)
        model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
        return model

    twins = Twins(make, denoise, cache_dir=shared_cache)
    assert twins.agree().compiled_calls >= 2
    twins.same_graph(seed=1)
