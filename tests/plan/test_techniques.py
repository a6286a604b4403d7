"""Components, techniques and tensor files, as people write them."""

import numpy
import pytest
from safetensors.numpy import save_file

from warmpipe import UsageError
from warmpipe.cli import plans
from warmpipe.plan.file import read_plan
from warmpipe.plan.job import Technique, TensorArgument


@pytest.fixture
def read(tmp_path):
    one = numpy.ones(2)
    save_file({"prompt_embeds": one, "pooled": one}, tmp_path / "text.safetensors")
    save_file({"anything": one}, tmp_path / "one.safetensors")
    save_file({f"w{n}": one for n in range(200)}, tmp_path / "weights.safetensors")
    save_file({}, tmp_path / "none.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "text.safetensors").read_bytes()[:-1])
    (tmp_path / "huge.safetensors").write_bytes(b"\xff" * 64)
    (tmp_path / "empty.safetensors").touch()
    (tmp_path / "q4.gguf").write_bytes(b"GGUF")
    (tmp_path / "page.gguf").write_text("<html>")

    def write_and_read(lines, start='model = "acme/flux"'):
        (tmp_path / "plan.toml").write_text(f"[[build]]\n{start}\n{lines}")
        return read_plan(tmp_path / "plan.toml")

    return write_and_read


@pytest.mark.parametrize(
    ("key", "spellings", "expected"),
    [
        (
            "quantization",
            ['"torchao-float8"', '" TorchAO_fp8"', '"Float8WeightOnlyConfig"'],
            Technique("torchao-float8"),
        ),
        (
            "quantization",
            ['{ name = "bnb nf4", components = ["a", "b"] }', '"bnb-nf4:components=[a, b]"'],
            Technique("bitsandbytes-nf4", components=("a", "b")),
        ),
        (
            "layerwise_casting",
            ["true", '"yes"', '"fp8"', '"torch.float8_e4m3fn"'],
            Technique("float8_e4m3fn"),
        ),
        ("offload", ['"model"', '"model_cpu_offload"'], Technique("model")),
        (
            "offload",
            ['"group:blocks=2"', '{ Name = "block_level", num_blocks_per_group = "2" }'],
            Technique("group", (("blocks", 2),)),
        ),
        (
            "step_cache",
            [
                '"first-block: threshold = 1e-1"',
                '{ name = "fb", threshold = " 0.1" }',
                '{name = "FirstBlockCacheConfig", threshold = 0.1}',
            ],
            Technique("first-block", (("threshold", 0.1),)),
        ),
        (
            "step_cache",
            ["'''PAB:a=[1, -2],b=True,c=\"x y\"'''"],
            Technique("pyramid-attention", (("a", (1, -2)), ("b", True), ("c", "x y"))),
        ),
        (
            "step_cache",
            ['{ name = "taylorseer", cache_identifiers = "0", use_lite_mode = "False" }'],
            Technique("taylorseer", (("cache_identifiers", ("0",)), ("use_lite_mode", False))),
        ),
        ("step_cache", ["false", '"None"', '"off"'], None),
    ],
)
def test_one_choice_in_many_forms(read, key, spellings, expected):
    jobs = read(f"{key} = [{', '.join(spellings)}]")
    assert [getattr(job.source, key) for job in jobs] == [expected] * len(spellings)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('"All"', [("all",)]),
        ('["unet", "vae.decoder"]', [("unet", "vae.decoder")]),
        ('"unet, vae"', [("unet", "vae")]),
        ('[["unet", "vae"], "all"]', [("unet", "vae"), ("all",)]),
    ],
)
def test_a_list_of_components_is_one_choice(read, written, expected):
    assert [job.components for job in read(f"components = {written}")] == expected


def test_files_are_found_beside_the_plan(read, tmp_path):
    text, one = str(tmp_path / "text.safetensors"), str(tmp_path / "one.safetensors")
    whole, named = read("""
        quantization = "q4.gguf"
        tensors = [
            "text.safetensors",
            { prompt_embeds = "text.safetensors", a = "text.safetensors:pooled", b = "one.safetensors" },
        ]
    """)  # noqa: E501
    assert whole.source.quantization == Technique("gguf", (("file", str(tmp_path / "q4.gguf")),))
    assert [each.argument for each in whole.tensors] == ["pooled", "prompt_embeds"]
    assert named.tensors == (
        TensorArgument("prompt_embeds", text, "prompt_embeds"),
        TensorArgument("a", text, "pooled"),
        TensorArgument("b", one, "anything"),
    )


def test_options_say_what_a_plan_says(read, tmp_path):
    expected = read(f"""
        components = ["transformer", "vae"]
        quantization = "quanto-int8"
        layerwise_casting = true
        tensors = [["{tmp_path}/text.safetensors", {{ latents = "one.safetensors" }}]]
        offload = {{ name = "disk", blocks = 2 }}
        [build.step_cache]
        name = "first-block"
        threshold = 0.1
    """)
    words = f"""acme/flux --components transformer --components vae --quantization quanto-int8
        --layerwise-casting float8 --offload disk:blocks=2 --step-cache first-block:threshold=0.1
        --tensors {tmp_path}/text.safetensors --tensors latents={tmp_path}/one.safetensors"""
    given = plans.check.make_context("check", words.split()).params
    del given["as_json"], given["cache_dir"]
    with plans._working_on(**given) as jobs:
        assert jobs == expected
    assert "offload disk(blocks=2), step cache first-block(threshold=0.1)" in str(jobs[0])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('quantization = "torchao-int9"', r"Did you mean 'torchao-int8'\?$"),
        ('quantization = "int8"', "Choose from torchao-int8, .* or a .gguf file"),
        ('quantization = "absent.gguf"', "Can't read .*absent.gguf: No such file"),
        ('quantization = "page.gguf"', "no GGUF file"),
        ('quantisation = "quanto-int8"', "Did you mean 'quantization'"),
        ('layerwise_casting = "int8"', "Choose from float8_e4m3fn"),
        ("offload = true", "Choose from model, group, disk"),
        ('offload = "sequential"', 'run eagerly. Write "group"'),
        ('offload = "model:blocks=2"', "no parameter 'blocks'"),
        ('offload = "group:block=2"', "Did you mean 'blocks'"),
        ('offload = "group:blocks=0"', "from 1 to 1024"),
        ("offload = { blocks = 2 }", "Say which one"),
        ('step_cache = "teacache"', "Choose from faster, first-block|Did you mean"),
        ('step_cache = "mag:a=' + "[" * 900 + '"', "NAME:PARAMETER=VALUE"),
        ('step_cache = { name = "mag", a = { b = 1 } }', "Make a a number"),
        ("dynamic = { batch = [4, 1] }", "the lowest size first"),
        ("dynamic = { heigth = [1, 4] }", "Did you mean 'height'"),
        ("components = []", "Name from 1 to 100"),
        ("components = [1]", "as text in quotes"),
        ('tensors = "absent.safetensors"', "no file .*absent.safetensors"),
        ('tensors = "."', "no file"),
        ('tensors = "~nosuchuser/a.safetensors"', "no such user"),
        (f'tensors = "{"a" * 900}"', "too long"),
        ('tensors = "cut.safetensors"', "damaged"),
        ('tensors = "huge.safetensors"', "damaged"),
        ('tensors = "empty.safetensors"', "damaged"),
        ('tensors = "none.safetensors"', "has no tensors"),
        ('tensors = "weights.safetensors"', "over 100 arguments"),
        ('tensors.a = "text.safetensors:poled"', "Did you mean 'pooled'"),
        ('tensors.latents = "text.safetensors"', "no tensor 'latents'. It has pooled, prompt_"),
        ('tensors = [["text.safetensors", "pooled=one.safetensors"]]', "given twice"),
        ('tensors = "text.safetensors"\ncall.pooled = 1', "in both call and tensors"),
        ('prompt_embeds = "text.safetensors"', "Write tensors.prompt_embeds"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(read, lines, message):
    with pytest.raises(UsageError, match=message) as raised:
        read(lines)
    assert len(str(raised.value)) < 500


def test_ranges_in_a_plan_and_as_options(read):
    (planned,) = read("dynamic = { batch = [1, 4], height = [512, 1024, 64] }")
    assert planned.dynamic == {"batch": range(1, 5), "height": range(512, 1025, 64)}
    typed = dict(map(plans._size_range, ["batch=1:4", "height = 512:1024:64"]))
    assert plans._jobs(None, {"model": "acme/flux", "dynamic": typed}) == [planned]
    with pytest.raises(UsageError, match="Write it as batch=1:4"):
        plans._size_range("batch=1-4")


def test_a_factory_quantizes_for_itself(read):
    with pytest.raises(UsageError, match="Quantize them there"):
        read('quantization = "quanto-int8"', 'factory = "app:make"')
