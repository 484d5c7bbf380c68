"""The docs and the code's layout say what is so."""

import ast
import doctest
import graphlib
import importlib
import re
import runpy
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_command_reference_is_up_to_date():
    assert runpy.run_path(ROOT / "docs" / "commands.py")["reference"]() == (
        ROOT / "docs" / "commands.md"
    ).read_text("utf-8")


@pytest.mark.parametrize(
    "file",
    [file for file in sorted((ROOT / "atlasfuse").rglob("*.py")) if ">>> " in file.read_text("utf-8")],
    ids=lambda file: file.stem,
)
def test_the_examples_in_docstrings_hold(file):
    module = importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def imports():
    """Pairs of an importing and an imported module of the package, each as the parts of its path."""
    package = ROOT / "atlasfuse"
    for file in package.rglob("*.py"):
        own = file.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            names = [alias.name for alias in getattr(node, "names", []) if isinstance(alias, ast.alias)]
            for name in [f"{node.module}.{n}" for n in names] if isinstance(node, ast.ImportFrom) else names:
                root, *parts = name.split(".")
                while parts and not any(
                    package.joinpath(*parts).with_suffix(s).exists() for s in ("", ".py")
                ):
                    parts.pop()
                if root == "atlasfuse" and parts and not own[0].startswith("__"):
                    yield own, tuple(parts)


def test_imports_point_down_the_table_of_folders():
    table = (ROOT / "docs" / "architecture.md").read_text("utf-8").split("| Folder |")[1].split("\n\n")[0]
    rows = [re.findall(r"`(\w+)", line.split("|")[1]) for line in table.splitlines()[2:]]
    depth = {name: number for number, names in enumerate(rows) for name in names}
    assert not [(own, other) for own, other in imports() if depth[other[0]] < depth[own[0]]]


def test_no_folders_import_each_other():
    graph = graphlib.TopologicalSorter()
    for own, other in imports():
        fork = next((n for n, (a, b) in enumerate(zip(own, other, strict=False), 1) if a != b), 0)
        if fork and all(ROOT.joinpath("atlasfuse", *parts[:fork]).is_dir() for parts in (own, other)):
            graph.add(own[:fork], other[:fork])
    assert len(list(graph.static_order())) > 10  # a cycle raises


def test_every_import_is_installed_for_users():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [
        wanted
        for name, listed in project["optional-dependencies"].items()
        if name != "dev"
        for wanted in listed
    ]
    declared = {re.match(r"[\w-]+", wanted)[0].lower() for wanted in project["dependencies"] + extras}
    imported = set()
    for file in (ROOT / "atlasfuse").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = (
                    [node.module] if isinstance(node, ast.ImportFrom) else [name.name for name in node.names]
                )
                imported |= {module.split(".")[0] for module in modules}
    providers = packages_distributions()
    for module in imported - sys.stdlib_module_names - {"atlasfuse"}:
        assert declared & {name.lower().replace("_", "-") for name in providers.get(module, [module])}, module
