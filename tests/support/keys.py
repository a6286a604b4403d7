"""The keys of a module's calls, with nothing compiled."""

import torch

from support.modules import inputs
from warmpipe.graph.call import CallDescriber
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.integrations.hooks import own_forward
from warmpipe.keys.key import ModelKey

MODEL = ModelKey("r1", "unet", None)


class Watcher:
    """Asks one long-lived describer, so that its cheap check is what gets tested."""

    def __init__(self, module, *args):
        self.module, self.args, self._describer = module, args, CallDescriber(module, CONVENTIONS)

    def call(self, **kwargs):
        with torch.no_grad():
            return self._describer.describe(MODEL, own_forward(self.module), self.args, kwargs)

    def key(self, **kwargs):
        return self.call(**kwargs).request.key


def key_of(module, *args, **kwargs):
    return Watcher(module, *(args or inputs())).key(**kwargs)
