"""The public names, arguments and flags. A release may add to them, and never take one away."""

import dataclasses
import inspect
import re

import pytest
from click.testing import CliRunner

import warmpipe
from warmpipe.cli.app import app

REMOTES = "remotes=None, trust_keys=None, trust_unsigned=None, write_back=None, sign_key=None"
CALLABLES = {
    "attach": "target, *, cache_dir=None, revision=None, on_miss=None, components=None, "
    "share_revisions=True, mode='default', dynamic=False, regional=False, channels_last=False, "
    f"max_variants=16, retry=False, {REMOTES}, max_size=None, lock_timeout=None, jobs=None",
    "save_pipe": "pipe, dir",
    "load_pipe": "pipe, dir, *, on_miss='raise', components=None, channels_last=False, "
    "mode='default', trust_keys=None",
    "Attachment.warm": "self, *args, **kwargs",
    "Attachment.report": "self",
    "Attachment.wait": "self, timeout=None",
    "Attachment.detach": "self",
    "Cache": f"cache_dir=None, *, max_size=None, lock_timeout=None, {REMOTES}",
    "Cache.compile": "self, module, args=(), kwargs=None, *, revision=None, mode='default', "
    "dynamic=False, retry=False",
    "Cache.load": "self, entry_id, module",
    "Cache.entries": "self, *, filters=(), sort='last_used', remote=None",
    "Cache.prune": "self, *, max_size=None, older_than=None, filters=(), all=False, dry_run=False, "
    "remote=None",
    "Cache.remove": "self, *entry_ids, dry_run=False, remote=None",
    "Cache.pin": "self, *entry_ids, remote=None",
    "Cache.unpin": "self, *entry_ids, remote=None",
    "Cache.verify": "self, *, repair=False, remote=None",
    "Cache.stats": "self",
    "Cache.doctor": "self",
    "Cache.push": "self, remote, ids=(), *, filters=(), sign_key=None, public=False, dry_run=False",
    "Cache.pull": "self, remote, *, filters=(), model=None, this_machine=False, trust_keys=None, "
    "trust_unsigned=None, dry_run=False",
}
ERRORS = {
    "WarmpipeError": [Exception],
    "CacheMiss": [warmpipe.WarmpipeError],
    "ArtifactMismatch": [warmpipe.CacheMiss],
    "CompileError": [warmpipe.WarmpipeError],
    "CorruptArtifact": [warmpipe.WarmpipeError],
    "RemoteError": [warmpipe.WarmpipeError],
    "StoreError": [warmpipe.WarmpipeError],
    "UntrustedArtifact": [warmpipe.WarmpipeError],
    "UsageError": [warmpipe.WarmpipeError, ValueError],
}
BUILD = (
    "model --plan --factory --revision --variant --dtype --device --size --batch --guidance "
    "--no-guidance --arg --mode --dynamic --regional --channels-last --components --quantization "
    "--layerwise-casting --offload --step-cache --tensors --range --no-weights --lock "
    "--pipeline --scheduler --shapes --config --parallel --setup --prepare --switches"
)
LIST = "--filter -f --sort --quiet -q --remote"
COMMANDS = {
    "build": f"{BUILD} --retry --jobs -j",
    "check": BUILD,
    "list": LIST,
    "ls": LIST,
    "show": "entry_id --remote --digests",
    "diff": "first second",
    "prune": "--max-size --older-than --filter -f --all --dry-run --yes -y --remote --lock",
    "rm": "ids --dry-run --remote",
    "pin": "ids --remote --lock",
    "unpin": "ids --remote --lock",
    "verify": "--repair --remote",
    "push": "remote ids --filter -f --sign-key --public --dry-run --lock",
    "pull": "remote --model --this-machine --filter -f --trust-key --trust-unsigned --dry-run "
    "--lock",
    "keygen": "file",
    "stats": "--prometheus",
    "why": "",
    "doctor": "",
    "dir": "",
    "plan": "--remote --trust-key --trust-unsigned --partial --exact",
}


def test_names():
    functions = {name for name in CALLABLES if "." not in name}
    assert set(dir(warmpipe)) == {
        *functions,
        *ERRORS,
        "Attachment",
        "ComponentReport",
        "Difference",
        "Entry",
        "Graph",
    }
    members = {
        f"{cls.__name__}.{name}"
        for cls in (warmpipe.Attachment, warmpipe.Cache, warmpipe.Graph)
        for name in dir(cls)
        if not name.startswith("_")
    }
    assert members == CALLABLES.keys() - functions | {"Attachment.stats", "Cache.dir"}


@pytest.mark.parametrize("name", CALLABLES)
def test_arguments(name):
    owner, _, member = name.partition(".")
    found = getattr(getattr(warmpipe, owner), member) if member else getattr(warmpipe, owner)
    parameters = inspect.signature(found).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == f"({CALLABLES[name]})"


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name):
    assert all(issubclass(getattr(warmpipe, name), base) for base in ERRORS[name])


def test_fields():
    assert warmpipe.Difference._fields == ("field", "cached", "requested")
    assert " ".join(warmpipe.Entry.__struct_fields__) == (
        "id model revision component dtype inputs torch_version force_upcast device size_bytes "
        "created last_used pinned mode diffusers_version peft_version content "
        "dynamic width height frames batch guidance lora"
    )
    assert " ".join(dataclasses.asdict(warmpipe.Attachment().stats)) == (
        "compiles loads compiled_calls eager_calls refusals seconds_spent seconds_saved "
        "captures replayed_calls uncaptured_calls checks disagreements reuses"
    )
    report = warmpipe.ComponentReport("unet", "unused", [], [])
    assert " ".join(dataclasses.asdict(report)) == "name state compiled uncompiled calls"


def test_commands_and_flags():
    found = {
        name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        for name, command in app.commands.items()
    }
    assert found.pop("run") == {"command", "--cache-dir"}
    assert found == {
        name: {*flags.split(), "--cache-dir", "--json"} for name, flags in COMMANDS.items()
    }


def test_help_lists_each_command_and_option_once_under_a_heading():
    def listed(*command):
        text = CliRunner().invoke(app, [*command, "--help"]).output
        return re.findall(r"(?m)^  (?:-\w, )?(-*[a-z][a-z-]*)(?: \S.*?)?  ", text), text

    names, text = listed()
    commands = [name for name in names if not name.startswith("-")]
    assert commands[:3] == ["list", "prune", "push"] and "\nEveryday commands:\n  list" in text
    assert sorted(commands) == sorted(app.commands.keys() - {"ls"})
    for command in ("build", "check"):
        names, text = listed(command)
        options = {max(each.opts, key=len) for each in app.commands[command].params} - {"model"}
        assert sorted(names) == sorted({*options, "--help"})
        assert "\nWhat to load:\n  --plan" in text
