"""A program that has paths wherever a model may hold one. It publishes all that it can.

It takes the folder of its models, relative to the current one, and a folder for `save_pipe`.
"""

import os
import sys
from pathlib import Path

import diffusers
import torch
from diffusers.configuration_utils import register_to_config

import warmpipe

SETTINGS = {"program": __file__, __file__: True}


class Block(torch.nn.Sequential):
    def __init__(self, folder):
        super().__init__(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        self.text, self.path, self.by_path = folder, Path(folder), {folder: 2}

    def forward(self, hidden, files):
        paths = self.text, SETTINGS["program"], os.environ["HOME"], *files, *files.values()
        scale = self.by_path[self.text] * SETTINGS[__file__]
        return super().forward(hidden) * scale * len(paths)


class Untraceable(diffusers.ModelMixin, diffusers.ConfigMixin):
    @register_to_config
    def __init__(self, folder):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block(folder), Block(folder)])

    def forward(self, hidden, file):
        try:
            bool(hidden.sum() > 0)
        except Exception:  # A trace has no values.
            raise RuntimeError(f"can't open '{file}'") from None
        for block in self.blocks:
            hidden = block(hidden, {file: file})
        return hidden


def main(models, saved):
    Untraceable(os.path.abspath(models)).save_pretrained(f"{models}-own")
    own = Untraceable.from_pretrained(f"{models}-own")
    pipes = [
        diffusers.DiffusionPipeline.from_pretrained(folder)
        for folder in (models, os.path.abspath(models))
    ]
    file = os.path.abspath("two words.txt")
    os.chdir(Path.home())  # From here, a relative path looks like a Hub id.

    pipes[0].unet.add_module(str(Path.home()).replace(".", "_"), torch.nn.Identity())
    pipes[0].unet.register_to_config(home=str(Path.home()))
    for pipe in pipes:
        warmpipe.attach(pipe, on_miss="eager")
        pipe(num_inference_steps=1)
    offload = {"num_blocks_per_group": 1, "offload_to_disk_path": os.path.abspath("offloaded")}
    pipe.unet.enable_group_offload(torch.device("cpu"), **offload)
    pipe(num_inference_steps=1)

    attachment = warmpipe.attach(own)
    with torch.no_grad():
        own(torch.ones(2, 8), file)
    attachment.wait()
    warmpipe.save_pipe(own, saved)


if __name__ == "__main__":
    main(*sys.argv[1:])
