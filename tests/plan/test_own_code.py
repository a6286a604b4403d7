"""`build` runs no Python that comes with a model. diffusers 0.35 would run each of these."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest

from support import models
from warmpipe import UsageError
from warmpipe.plan.job_options import expand
from warmpipe.plan.loading.pipelines import load_pipeline

CODE = """
import pathlib
from diffusers import DDPMPipeline, UNet2DModel

pathlib.Path("ran").touch()

class Own(DDPMPipeline):
    pass
"""


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    models.ddpm().save_pretrained(folder := tmp_path_factory.mktemp("ddpm"))
    return folder


@pytest.fixture
def model(stock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # As `python -m warmpipe` has it.
    modules = diffusers.utils.dynamic_modules_utils
    monkeypatch.setattr(modules, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    return Path(shutil.copytree(stock, tmp_path / "planted"))


def edit_index(folder, **entries):
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | entries))


def own_pipeline(model):
    (model / "own.py").write_text(CODE)
    edit_index(model, _class_name=["own", "Own"])


def own_component(model):
    (model / "unet/own.py").write_text(CODE)
    edit_index(model, unet=["own", "UNet2DModel"])


def importable_module(model):
    (model / "own.py").write_text(CODE)
    edit_index(model, unet=["planted.own", "UNet2DModel"])


def file_named_like_a_library(model):
    (model / "unet/diffusers.py").write_text(CODE)


def file_that_nothing_names(model):
    (model / "None.py").write_text(CODE)


def pipeline_as_a_component(model):
    shutil.copytree(model, "inner")
    own_pipeline(Path("inner"))
    shutil.rmtree(model / "unet")
    shutil.move("inner", model / "unet")
    edit_index(model, unet=["diffusers", "DiffusionPipeline"])


def make_modular(model, **entries):
    (model / "own.py").write_text(CODE)
    (model / "model_index.json").unlink()
    index = {
        "_class_name": "StableDiffusionXLModularPipeline",
        "_blocks_class_name": "StableDiffusionXLAutoBlocks",
    }
    (model / "modular_model_index.json").write_text(json.dumps(index | entries))


def modular_component(model):
    how = {"repo": str(model), "subfolder": "unet", "type_hint": ["planted.own", "UNet2DModel"]}
    make_modular(model, unet=["diffusers", "UNet2DModel", how])


def modular_blocks(model):
    make_modular(model)
    for name in ("config.json", "modular_config.json"):
        (model / name).write_text(json.dumps({"auto_map": {"ModularPipelineBlocks": "own.Own"}}))


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (own_pipeline, "its model_index.json names a class of its own"),
        (own_component, "its model_index.json takes 'unet' from 'own'"),
        (importable_module, "its model_index.json takes 'unet' from 'planted.own'"),
        (file_named_like_a_library, "it brings the Python file 'diffusers.py'"),
        (file_that_nothing_names, "it brings the Python file 'None.py'"),
        (pipeline_as_a_component, "its model_index.json names a class of its own"),
        (modular_component, "its modular_model_index.json takes 'unet' from 'planted.own'"),
        (modular_blocks, "config.json names a class of its own"),
    ],
)
def test_a_model_with_code_of_its_own_is_refused(plant, cause, model):
    plant(model)
    (job,) = expand({"model": str(model), "device": "cpu"})
    with pytest.raises(Exception) as raised:
        load_pipeline(job.source)
    assert not Path("ran").exists()
    assert raised.type is UsageError
    assert cause in str(raised.value)
    assert str(raised.value).endswith("load it in a factory.")


def test_it_is_refused_without_weights_too(model):
    own_component(model)
    (job,) = expand({"model": str(model), "device": "cpu"})
    with pytest.raises(UsageError, match="takes 'unet' from 'own'"):
        load_pipeline(job.source, weights=False)


def test_a_factory_may_load_it(model):
    own_pipeline(model)
    with pytest.raises(UsageError):
        load_pipeline(expand({"model": str(model)})[0].source)
    Path("trusting.py").write_text(
        "from diffusers import DiffusionPipeline\n"
        "def load(): return DiffusionPipeline.from_pretrained('planted', trust_remote_code=True)"
    )
    (job,) = expand({"factory": "trusting:load"})
    assert type(load_pipeline(job.source)).__name__ == "Own"
