"""The manual's examples run, and its links and settings exist."""

import re
import shlex
from pathlib import Path

import pytest

from support import scripts
from support.hub import hub  # noqa: F401
from warmpipe.cli.app import app
from warmpipe.plan.file import read_plan

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("cache_schema/*.md")),
    ROOT / "tools/README.md",
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.compiles
@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if blocks(p, "python")], ids=lambda p: p.name
)
def test_python_examples_run_compiled(page, shared_cache, tmp_path, ddpm_name):
    code = "\n".join([*blocks(page, "python"), "report(cached)"])
    ran = scripts.run(code, cwd=tmp_path, WARMPIPE_CACHE_DIR=shared_cache)
    assert ran["compiled_calls"] > 0 == ran["eager_calls"]


@pytest.mark.compiles
def test_the_readmes_first_pages_print_what_they_show(tmp_path, ddpm_name, request):
    def without_chance(text):
        return re.sub(
            r"\b[0-9a-f]{8}\b|[0-9.]+ (MB|seconds?|minutes?)|2\.\d+\.\d+", "_", text
        ).split()

    def cachectl(line, cache):
        words = shlex.split(line, comments=True)
        return scripts.cachectl(*words, cwd=tmp_path, WARMPIPE_CACHE_DIR=tmp_path / cache)

    readme = PAGES[0]
    code = "\n".join(["printed = []; print = printed.append", *blocks(readme, "python")])
    code += "\ndel print\nreport(cached, printed=[*map(str, printed)])"
    ran = scripts.run(code, WARMPIPE_CACHE_DIR=tmp_path / "first")
    assert (ran["compiles"], ran["compiled_calls"], ran["eager_calls"]) == (1, 10, 0)
    assert [*map(without_chance, ran["printed"])] == [*map(without_chance, blocks(readme, "text"))]

    (console,) = blocks(readme, "console")
    for line, shown in re.findall(r"(?m)^\$ cachectl (.*)\n((?:[^$].*\n)+)", console):
        done = cachectl(line, "first")
        assert without_chance(done.stdout or done.stderr) == without_chance(shown)

    request.getfixturevalue("hub")  # Only now, as it does not have the model.
    sharing = readme.read_text().partition("To share graphs")[2].partition("\n## ")[0]
    for line in re.findall("(?m)^cachectl (.*)", sharing):
        cachectl(line, "second" if line.startswith("pull") else "first")
    first, second = (cachectl("list --quiet", cache).stdout for cache in ("first", "second"))
    assert first == second != ""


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
    usual, (*lowest, oldest_hub) = pinned("constraints.txt"), pinned("lowest.txt")
    rows = {
        "test": ["3.11", *usual],
        "test-versions lowest": ["3.11", *lowest, f"{oldest_hub}, {tool['MIDDLE_HUB']}"],
        "test-versions newest": ["3.11", tool["NEWEST_TORCH"], *usual[1:]],
        "test-versions python": [tool["SECOND_PYTHON"], tool["NEWEST_TORCH"], *usual[1:]],
    }
    for name, cells in rows.items():
        assert f"| `tools/{name}` | {' | '.join(cells)} |" in PAGES[0].read_text()
