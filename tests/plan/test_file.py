"""Plans as people write and save them."""

import codecs

import pytest

from warmpipe import UsageError
from warmpipe.cli.plans import _call_argument
from warmpipe.plan.file import read_plan
from warmpipe.plan.job import Job, Source
from warmpipe.plan.job_options import expand

PLAN = """# Café
[[build]]
model = "acme/sd"
dtype = "float16"
size = "512x768"
"""
JOB = Job(Source("acme/sd", dtype="float16"), size=(512, 768))


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        path = tmp_path / "plan.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_plan(path)

    return write_and_read


@pytest.mark.parametrize(
    "content",
    [
        PLAN,
        codecs.BOM_UTF8 + PLAN.encode(),
        PLAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + PLAN.encode("utf-16-be"),
        PLAN.encode("utf-16-le"),
        PLAN.replace("\n", "\r"),
        PLAN.replace("float16", "fp16"),
        PLAN.replace("float16", " torch.Float16 "),
        PLAN.replace("512x768", "512 X 768"),
        PLAN.replace("512x768", "512\N{MULTIPLICATION SIGN}768"),
        PLAN.replace("dtype", "DType").replace("[[build]]", "[build]"),
        PLAN + 'batch = "1"\ndynamic = "no"',
    ],
)
def test_one_plan_in_many_forms(read, content):
    assert read(content) == [JOB]


def test_a_list_means_every_combination(read):
    jobs = read("""
        [[build]]
        model = "acme/sd"
        size = ["8x8", "16x8"]
        batch = [1, 4]
        call = { num_inference_steps = [2, 3], controlnet_conditioning_scale = [[0.5, 1.0]] }
        [[build]]
        factory = "app.pipes:make"
    """)
    assert {(job.size, job.batch, job.call["num_inference_steps"]) for job in jobs[:-1]} == {
        (size, batch, steps) for size in ((8, 8), (16, 8)) for batch in (1, 4) for steps in (2, 3)
    }
    assert jobs[0].call["controlnet_conditioning_scale"] == [0.5, 1.0]
    assert jobs[8:] == [Job(Source(factory="app.pipes:make"))]


def test_modes(read):
    jobs = read(PLAN + 'mode = ["reduce-overhead", "Max_Autotune"]')
    assert [job.mode for job in jobs] == ["reduce-overhead", "max-autotune"]


def test_a_folder_is_found_beside_the_plan(read, tmp_path):
    (tmp_path / "acme/sd").mkdir(parents=True)
    assert read(PLAN)[0].source.model == str(tmp_path / "acme/sd")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAN + "bacth = 2", r"\[\[build\]\] 1: there is no key 'bacth'. Did you mean 'batch'"),
        (PLAN + "num_inference_steps = 2", r"go in \[build.call\]"),
        (PLAN.replace("[[build]]", "[[builds]]"), "Did you mean 'build'"),
        (PLAN.replace("float16", "fp8"), "dtype is 'fp8'. Choose from"),
        (PLAN.replace('"512x768"', "512x768"), "line 5.*straight quotes"),
        (PLAN.replace(" = ", " =\xa0"), "no-break spaces"),
        (f"```toml\n{PLAN}```", "Remove the ``` lines"),
        (PLAN.replace('"512x768"', "[512, 768]"), "ambiguous"),
        (PLAN.replace("512x768", "0x768"), "from 1 to 16384"),
        (PLAN + "batch = 1.5", "number of images"),
        (PLAN + 'mode = "fast"', "mode is 'fast'. Choose from default, reduce-overhead"),
        (PLAN + "batch = []", "empty list"),
        (PLAN + 'factory = "a:b"', "either a model or a factory"),
        (PLAN + 'Size = "8x8"', "given twice"),
        (PLAN + f"call = {{ a = {[*range(200)]}, b = {[*range(200)]} }}", "more than 10000"),
        (PLAN.encode("cp1252"), "Save it as UTF-8"),
        ("", r"no \[\[build\]\] table"),
        ("#" * (5 << 20), "larger than"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_mistake_is_named(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("[build" + ".a" * 20_000 + "]", "line 6 has a key of more than 8"),
        ("call = { " + "'a' . \"b\"." * 10_000 + "c = 1 }", "dotted parts"),
        ('call.a = """\\""""" # "\ncall' + ".a" * 20_000 + " = 1", "line 7 .*dotted parts"),
        ("".join(f"k{n}.a.a.a.a.a.a.a = 1\n" for n in range(9000)), "line 8339 .*key too many"),
        ("call.a = " + "{a=" * 2000, "nested more than 16"),
        ("call.a = " + "[\n" * 2000, "line 22 .*nested more than 16"),
        ("call.a = [1, 0o" + "7" * 9000 + "]", "a number of more than 100"),
        ("call.a = -1." + "0" * 9000, "a number of more than 100"),
        ("mode = 0b" + "1" * 90_000, "a number of more than 100"),
        ("batch = 0x" + "f" * 90, "from 1 to 1024"),
        ('batch = "' + "9" * 9000 + '"', "from 1 to 1024"),
        ('device = "cuda:' + "9" * 9000 + '"', "cuda:N"),
        ('revision = "' + "r" * 9000 + '"', "1024 characters"),
        ('[[build]]\nmodel = "a"\nsize = "1' + " " * 500_000 + 'z"', "WIDTHxHEIGHT"),
        ('[[build]]\nmodel = "~nosuchuser/sd"', "no such user"),
        ('call.a = "' + '\\"' * 100_000, "not TOML"),
        ("k" * 9000 + " = 1", "there is no key"),
        (f"[{'k' * 9000}]\n" * 2, "not TOML.*line 7"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_too_large_is_refused_in_a_short_message(read, lines, message):
    with pytest.raises(UsageError, match=message) as raised:
        read(PLAN + lines)
    assert len(str(raised.value)) < 500


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_the_limits_do_not_look_into_texts_and_comments(read, quote):
    text = "a." * 20 + "[" * 20 + "9" * 200
    (job,) = read(f"{PLAN}call.prompt = {quote}{text}{quote} # {text}")
    assert job.call == {"prompt": text}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("A. B. C. D. E. F. G. H. I. J.",) * 2,
        ("1.2.3.4.5.6.7.8.9.10",) * 2,
        ("pi is 3." + "1" * 200,) * 2,
        (str(2**64), 2**64),
        ("[[0.5, 1.0]]", [[0.5, 1.0]]),
        ("{ a.b = 0x10 }", {"a": {"b": 16}}),
    ],
)
def test_an_arg_is_toml_or_else_plain_text(text, value):
    assert _call_argument(f"name={text}") == ("name", value)


@pytest.mark.parametrize(
    "written", ["int64 1x77", " INT64  1 X 77 ", "int64\N{NO-BREAK SPACE}1*77"]
)
def test_a_made_up_tensor_in_many_forms(written):
    (job,) = expand({"model": "a/b", "shapes": {"mask": written}})
    assert [(each.argument, each.shape, each.dtype) for each in job.shapes] == [
        ("mask", (1, 77), "int64")
    ]


@pytest.mark.parametrize("written", ["", "1,77", "complex 1x2", "0x2", "99999x99999", [1, 77]])
def test_a_bad_shape_is_refused(written):
    with pytest.raises(UsageError, match="shapes is"):
        expand({"model": "a/b", "shapes": {"mask": written}})
