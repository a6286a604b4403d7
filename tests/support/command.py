"""Runs `cachectl` on one cache, as a user does."""

import json
import sys

from support import scripts

COMMAND = [sys.executable, "-m", "warmpipe"]


class Cachectl:
    def __init__(self, cache_dir):
        self._settings = {"WARMPIPE_CACHE_DIR": cache_dir}
        self.env = scripts.environment(**self._settings)

    def __call__(self, *arguments, **options):
        return scripts.cachectl(*arguments, **(self._settings | options))

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)
