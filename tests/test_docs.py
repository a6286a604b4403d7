"""The manual's examples run, and its links and settings exist."""

import re
import shlex
from pathlib import Path

import pytest

from support import scripts
from warmpipe.cli.app import app
from warmpipe.plan.file import read_plan

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("cache_schema/*.md")),
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.compiles
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run_compiled(page, shared_cache, tmp_path, ddpm_name):
    code = "\n".join([*blocks(page, "python"), "report(cached)"])
    ran = scripts.run(code, cwd=tmp_path, WARMPIPE_CACHE_DIR=shared_cache)
    assert ran["compiled_calls"] > 0 == ran["eager_calls"]


def test_commands_take_the_options_that_are_shown():
    commands = app.commands
    shown = [block for page in PAGES for block in blocks(page, "(?:sh|console|dockerfile)")]
    lines = re.findall(r"\bcachectl ([a-z].*)", re.sub("#.*| > .*", "", "".join(shown)))
    assert len(lines) > 15
    for line in lines:
        name, *words = shlex.split(line)
        commands[name].make_context(name, words)


def test_the_example_plan_is_read(tmp_path):
    text = "".join(blocks(ROOT / "docs/building.md", "toml"))
    (tmp_path / "plan.toml").write_text(text)
    assert len(read_plan(tmp_path / "plan.toml")) == 2 * 2 + 1 + 1


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_settings_are_those_of_the_code():
    def found(pattern, paths):
        return {name for path in paths for name in re.findall(pattern, path.read_text())}

    read = found(
        r'(?:text|flag|seconds|share|or_setting)\([^()"]*"([A-Z_]+)"', ROOT.glob("src/**/*.py")
    )
    assert found(r"WARMPIPE_([A-Z_]+)", PAGES) == read


def test_the_table_of_versions_is_what_the_tools_run():
    def pinned(file):
        pins = dict(re.findall(r"(\S+)==(\S+)", (ROOT / "tools" / file).read_text()))
        return [pins[n] for n in ("torch", "diffusers", "transformers", "peft", "huggingface_hub")]

    tool = dict(re.findall(r"(?m)^([A-Z_]+)=(\S+)$", (ROOT / "tools/test-versions").read_text()))
    usual, (*lowest, hub) = pinned("constraints.txt"), pinned("lowest.txt")
    rows = {
        "test": ["3.11", *usual],
        "test-versions lowest": ["3.11", *lowest, f"{hub}, {tool['MIDDLE_HUB']}"],
        "test-versions newest": ["3.11", tool["NEWEST_TORCH"], *usual[1:]],
        "test-versions python": [tool["SECOND_PYTHON"], tool["NEWEST_TORCH"], *usual[1:]],
    }
    for name, cells in rows.items():
        assert f"| `tools/{name}` | {' | '.join(cells)} |" in PAGES[0].read_text()
