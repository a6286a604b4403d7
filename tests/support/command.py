"""Runs `cachectl` as a user does."""

import json
import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "warmpipe"]


class Cachectl:
    def __init__(self, cache_dir):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WARMPIPE_")}
        self.env = inherited | {"WARMPIPE_CACHE_DIR": str(cache_dir)}

    def __call__(self, *arguments, status=0, stdin=subprocess.DEVNULL, **variables):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)],
            env=self.env | variables,
            stdin=stdin,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)
