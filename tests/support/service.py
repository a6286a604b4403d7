"""An ordinary web service that never imports warmpipe. Each path is one kind of request.

It reads its models from `models/` in the current folder.
"""

import io

import diffusers
import numpy
import torch
from diffusers.callbacks import SDCFGCutoffCallback
from PIL import Image

ABSENT = {"safety_checker": None, "feature_extractor": None}
WHITE = Image.new("RGB", (16, 16), "white")

text = diffusers.StableDiffusionPipeline.from_pretrained("./models/sd", **ABSENT)
redraw = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(text)
inpaint = diffusers.StableDiffusionInpaintPipeline(**text.components, requires_safety_checker=False)
edges = diffusers.ControlNetModel.from_pretrained("./models/edges")
controlled = diffusers.StableDiffusionControlNetPipeline.from_pipe(text, controlnet=edges)


def styled(name, scale):
    def request(**arguments):
        text.load_lora_weights(
            f"./models/{name}", weight_name="lora.safetensors", adapter_name=name
        )
        text.set_adapters(name, scale)
        try:
            return text(**arguments)
        finally:
            text.unload_lora_weights()

    return request


REQUESTS = {
    "square": (text, {}),
    "wide": (text, {"width": 24, "height": 16}),
    "unguided": (text, {"guidance_scale": 1.0, "width": 24, "height": 16}),
    "img2img": (redraw, {"image": WHITE, "strength": 0.8}),
    "inpainting": (inpaint, {"image": WHITE, "mask_image": WHITE}),
    "cut-off": (text, {"callback_on_step_end": SDCFGCutoffCallback(cutoff_step_ratio=0.5)}),
    "ink": (styled("ink", 0.7), {}),
    "oil": (styled("oil", 1.0), {}),
    "controlnet": (controlled, {"image": WHITE, "controlnet_conditioning_scale": 0.8}),
}


def picture(kind):
    pipe, own = REQUESTS[kind]
    common = {"prompt": "a cat", "num_inference_steps": 4, "output_type": "np"}
    return pipe(**common, **own, generator=torch.Generator().manual_seed(0)).images


async def app(scope, receive, send):
    numpy.save(body := io.BytesIO(), picture(scope["path"].strip("/")))
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": body.getvalue()})
