import re
import runpy
from pathlib import Path

import pytest

import relume

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "relume"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *PACKAGE.rglob("*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_command_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "cli.py"))
    stored = script["PAGE"].read_text(encoding="utf-8")
    assert stored == script["reference"](), "Run: python docs/cli.py"


def test_every_public_name_is_documented():
    words = re.findall(r"\w+", (ROOT / "docs" / "python.md").read_text(encoding="utf-8"))
    assert set(relume.__all__) <= set(words)


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_source_paths_exist(page):
    text = page.read_text(encoding="utf-8")
    tops = "benchmarks|docs|examples|integrations|native|src|tests"
    for path in re.findall(rf"(?<=[\s`])(?:{tops})/[\w./-]*[\w/]", text):
        assert (ROOT / path).exists(), path
    packages = "|".join(init.parent.name for init in PACKAGE.glob("*/__init__.py"))
    for path in re.findall(rf"`((?:{packages})/[\w./]*)`", text):
        assert (PACKAGE / path).exists(), path


def test_pages_that_the_code_cites_exist():
    for source in [*PACKAGE.rglob("*.py"), *ROOT.glob("benchmarks/*.py")]:
        for path in re.findall(r"docs/[\w-]+\.md", source.read_text(encoding="utf-8")):
            assert (ROOT / path).exists(), f"{source.name} cites {path}"
