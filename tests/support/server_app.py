"""The application of docs/deployment.md, around a small module. gunicorn imports it."""

import json
import os

import torch

import warmpipe
from support.modules import Labelled, labelled_inputs, net

module, plain = net(cls=Labelled), net(cls=Labelled)
cached = warmpipe.attach(module, on_miss="raise")
cached.warm(*labelled_inputs())


def application(request, respond):
    arguments = labelled_inputs(int(request["QUERY_STRING"]))
    try:
        with torch.no_grad():
            error = float((module(*arguments) - plain(*arguments)).abs().max())
    except IndexError:
        respond("400 Bad Request", [])
        return [b"{}"]
    respond("200 OK", [])
    stats = cached.stats
    facts = {"pid": os.getpid(), "error": error, "eager": stats.eager_calls, "loads": stats.loads}
    return [json.dumps(facts).encode()]
