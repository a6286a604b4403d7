"""A program that never imports warmpipe. It is a script, and also a WSGI and an ASGI application.

MODEL names the pipeline.
"""

import json
import multiprocessing
import os
import sys

import numpy
import torch
from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained(os.environ["MODEL"])
pipe.set_progress_bar_config(disable=True)


def picture(batch=1):
    options = {"num_inference_steps": 2, "output_type": "np", "generator": torch.manual_seed(0)}
    return pipe(batch_size=batch, **options).images


def wsgi(request, respond):
    respond("200 OK", [])
    return [json.dumps(picture().shape).encode()]


async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps(picture().shape).encode()})


if __name__ == "__main__":
    for word in sys.argv[1:]:
        if word.endswith(".npy"):
            numpy.save(word, picture())
        elif word.isdigit():
            picture(int(word))
        else:  # A start method and a batch, as in `fork:2`.
            method, batch = word.split(":")
            child = multiprocessing.get_context(method).Process(target=picture, args=[int(batch)])
            child.start()
            child.join()
            assert child.exitcode == 0
