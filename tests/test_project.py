"""The docs and the code's layout say what is so."""

import ast
import re
import runpy
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_command_reference_is_up_to_date():
    assert runpy.run_path(ROOT / "docs" / "commands.py")["reference"]() == (
        ROOT / "docs" / "commands.md"
    ).read_text("utf-8")


def test_the_python_examples_run(tmp_path, monkeypatch, capsys):
    (tmp_path / "sample_data").symlink_to(ROOT / "sample_data")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(
        "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text("utf-8"), re.S)),
        names,
    )
    assert capsys.readouterr().out.count(" ok 0.") == 5
    assert (names["bone"] == (names["image"].array > 300)).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_imports_point_down_the_table_of_layers():
    table = (ROOT / "docs" / "architecture.md").read_text("utf-8").split("## ")[0]
    rows = [
        re.findall(r"`(\w+)/?`", line.split("|")[2]) for line in table.splitlines() if line.startswith("|")
    ]
    depth = {name: number for number, names in enumerate(rows) for name in names}
    upward = []
    for file in (ROOT / "atlasfuse").rglob("*.py"):
        own = file.relative_to(ROOT / "atlasfuse").parts[0].removesuffix(".py")
        modules = [
            n.module for n in ast.walk(ast.parse(file.read_text("utf-8"))) if isinstance(n, ast.ImportFrom)
        ]
        imported = {module.split(".")[1] for module in modules if module.startswith("atlasfuse.")}
        upward += [
            (file.name, name) for name in imported if not own.startswith("__") and depth[name] < depth[own]
        ]
    assert not upward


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
