"""Runs the samples in the README and the docs, and follows their links.

A page's blocks run in order, in one namespace and an empty folder: ```python as it stands, and of ```bash
the lines that start with `dualrl`. A ```toml block is parsed, and saved if it opens with `# NAME.toml`.
"""

import pkgutil
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import gymnasium
import pytest

import dualrl_agents
import dualrl_plugins
from dualrl_plugins import testing
from dualrl_plugins.cli import main
from dualrl_plugins.core import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    for link in re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def run_samples(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "python":
            padding = "\n" * text.count("\n", 0, block.start(2))  # so that tracebacks point into the page
            exec(compile(padding + code, page, "exec"), namespace)
        elif language == "bash":
            for command in re.findall(r"^dualrl .*", code.replace("\\\n", " "), re.M):
                with pytest.raises(SystemExit) as stop:
                    main(shlex.split(command, comments=True)[1:])
                assert not stop.value.code, command
        elif language == "toml":
            tomllib.loads(code)
            if named := re.match(r"# ([\w-]+\.toml)\n", code):
                Path(named[1]).write_text(code, encoding="utf-8")


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """Also forgets the plugins and envs that a page registers."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    registry.register_envs()
    known = set(gymnasium.registry)
    yield tmp_path
    registry.host.cache_clear()
    for env_id in gymnasium.registry.keys() - known:
        del gymnasium.registry[env_id]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_samples_run(page, empty_folder):
    run_samples(page)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "examples/README.md"], ids=name_of)
def test_links_resolve(page):
    assert not list(broken_links(page))


@pytest.mark.parametrize(
    "path",
    [
        "dualrl_plugins.testing:check_agent",
        "dualrl_plugins.models.dirichlet:Dirichlet",
        "dualrl_plugins.data.summary:summarize",
        "dualrl_plugins.sweeps.results:Results",
        "dualrl_agents.zoo:register",
    ],
)
def test_documented_deep_paths_import(path):
    assert callable(pkgutil.resolve_name(path))


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", prose(ROOT / "docs/api.md")))
    assert not {*dualrl_plugins.__all__, *dualrl_agents.__all__, *testing.__all__} - listed


def test_the_site_and_the_index_lead_to_every_page():
    pages = {page.name for page in ROOT.glob("docs/*.md")}
    assert set(re.findall(r"[\w-]+\.md", (ROOT / "zensical.toml").read_text())) == pages
    assert set(re.findall(r"[\w-]+\.md", prose(ROOT / "docs/index.md"))) | {"index.md"} == pages


def test_the_map_has_the_layers_that_lint_enforces():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][1]
    section = prose(ROOT / "docs/architecture.md").split("## ")[1]
    rows = [re.findall(r"`(\w+)`", row) for row in re.findall(r"^\| (`.*?) \|", section, re.M)]
    assert [" | ".join(row) for row in rows] == contract["layers"]


def test_the_results_are_those_of_the_data_files():
    table = runpy.run_path(str(ROOT / "benchmarks/summarise.py"))["table"]
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    marked = re.findall(r"<!-- summarise (.*?) -->\n\n((?:\|.*\n)+)", page)
    assert len(marked) == page.count("<!--") > 0
    for arguments, shown in marked:
        file, *columns = arguments.split()
        assert shown.strip() == table(ROOT / "benchmarks/results" / file, columns)


@pytest.mark.parametrize(
    ("sample", "error"),
    [
        ("```python\nx = 0\n```\n```python\n1 / x\n```", ZeroDivisionError),
        ("```bash\ndualrl inspect \\\n  missing.npz\n```", AssertionError),
        ("```toml\nkey =\n```", tomllib.TOMLDecodeError),
    ],
)
def test_a_bad_sample_is_noticed(empty_folder, sample, error):
    (page := empty_folder / "page.md").write_text(sample)
    with pytest.raises(error):
        run_samples(page)


def test_a_bad_link_is_noticed(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A title\n[a](#a-title) [b](#other) [c](gone.md) [d](page.md)"
    )
    assert list(broken_links(page)) == ["#other", "gone.md"]
