"""The manual and the examples describe the product as it is."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

from blocks.kinds import load_cluster, parse_cluster
from blocks.parsing import parse_settings
from blocks.yaml_file import read_yaml
from deployments.nightly import Schedules
from docs import generate
from flows.pipeline import show_pipeline
from tasks.settings import RunSettings

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
EXAMPLES = PROJECT / "data/examples"
BLOCKS = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in PAGES
    for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
]
QUOTED = [
    message
    for cell in re.findall(r"^\| (.*?) \|", (PROJECT / "docs/troubleshooting.md").read_text(), re.MULTILINE)[
        1:
    ]
    for message in cell.split("`, `")
]
ANY = "\0"


@pytest.mark.parametrize("block", BLOCKS)
def test_each_yaml_block_loads(block, tmp_path):
    (tmp_path / "block.yaml").write_text(block)
    values = read_yaml(tmp_path / "block.yaml")
    if "kind" in values:
        assert parse_cluster(values, "block").kind == values["kind"]
    else:
        loaded = parse_settings(Schedules if "schedules" in values else RunSettings, values)
        assert loaded.model_fields_set >= values.keys()


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_each_example_dry_runs(path, shown):
    is_run = path.name.endswith(".run.yaml")
    settings = parse_settings(RunSettings, read_yaml(path) if is_run else {"cluster": path.name})
    show_pipeline(settings, load_cluster(settings.cluster, EXAMPLES))
    assert any(title.startswith("train: job") for title in shown)


@pytest.fixture
def shown():
    from tasks.reporting.report import Display, displaying

    class Titles(Display, list):
        def show(self, title, text):
            self.append(title)

    with displaying(titles := Titles()):
        yield titles


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@cache
def texts_in_the_code():
    """All strings but docstrings, with ANY for each value that is filled in."""
    packages = ("blocks", "deployments", "flows", "jobs", "pretrain_flows", "tasks")
    texts = []
    for path in (path for package in packages for path in (PROJECT / package).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                texts.append("".join(p.value if isinstance(p, ast.Constant) else ANY for p in node.values))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                texts.append(node.value)
    return texts


@pytest.mark.parametrize("message", QUOTED)
def test_each_message_on_the_troubleshooting_page_is_in_the_code(message):
    pattern = re.compile(f"[^\n]*{ANY}[^\n]*".join(map(re.escape, message.strip("`").split("..."))))
    assert any(map(pattern.search, texts_in_the_code()))


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_settings_page_is_current_and_describes_every_key():
    page = generate.render()
    assert generate.PAGE.read_text() == page, "Run `make docs`."
    assert not re.findall(r"^\| (`\w+`) .*\|  \|$", page, re.MULTILINE)
