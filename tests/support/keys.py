"""The keys of a module's calls, with nothing compiled."""

import torch

from support.modules import inputs
from warmpipe.graph.interception import own_forward
from warmpipe.graph.state.call import Observer
from warmpipe.key import ModelKey

MODEL = ModelKey("r1", "unet", None)


class Watcher:
    """Asks one long-lived observer, so that its cheap check is what gets tested."""

    def __init__(self, module, *args):
        self.module, self.args, self._observer = module, args, Observer(module)

    def call(self, **kwargs):
        with torch.no_grad():
            return self._observer.observe(MODEL, own_forward(self.module), self.args, kwargs)

    def key(self, **kwargs):
        return self.call(**kwargs).request.key


def key_of(module, *args, **kwargs):
    return Watcher(module, *(args or inputs())).key(**kwargs)
