"""Runs Python in a new process, as a user's next start would be."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parent.parent
NO_COMPILER = {"CXX": "/bin/false"}

_PRELUDE = """
import dataclasses, json, sys, torch, warmpipe
from support.twins import distance

def report(cached=None, **facts):
    print(json.dumps({**(dataclasses.asdict(cached.stats) if cached else {}), **facts}))
"""


def source(code):
    return _PRELUDE + textwrap.dedent(code)


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **{k: str(v) for k, v in variables.items()}}


def with_packages(folder, *pins):
    """Installs other releases into a folder. Returns the variables that give a script those."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*pip, *pins], check=True)
    return {"PYTHONPATH": f"{folder}:{environment()['PYTHONPATH']}"}


def _python(*args, cwd=None, stdin=None, **variables):
    command = [sys.executable, *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=cwd, stdin=stdin, env=environment(**variables), **pipes)


def start(code, *args, **options):
    return _python("-c", source(code), *args, **options)


def start_cachectl(*args, **options):
    return _python("-m", "warmpipe", *args, **options)


def await_line(process, *starts):
    """Reads a running process's standard error up to a line with such a start, and returns it."""
    line = next((line for line in process.stderr if line.startswith(starts)), None)
    assert line, f"it ended without a line that starts with one of {starts}"
    return line


def finish(process):
    """What the script passed to `report`, and its standard error under `log`."""
    output, log = process.communicate(timeout=900)
    assert process.returncode == 0, log
    return {**json.loads(output.splitlines()[-1]), "log": log}


def run(code, *args, **options):
    return finish(start(code, *args, **options))


def cachectl(*args, status=0, stdin=subprocess.DEVNULL, **options):
    process = start_cachectl(*args, stdin=stdin, **options)
    output, log = process.communicate(timeout=900)
    assert process.returncode == status, log
    assert "Traceback" not in log
    return subprocess.CompletedProcess(args, status, output, log)
