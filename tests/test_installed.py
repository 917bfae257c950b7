"""The package as users get it: built, installed elsewhere, and run as its docs say."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest

from tests.kit import ROOT, python
from tests.upstream import Upstream

DOCS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    f"{path.name}-{index}": code
    for path in DOCS
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.S))
}


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, **options
    ).stdout


def test_importing_loads_nothing_heavy():
    code = "from evodefense import Settings, build_graph; import sys; print(*sys.modules)"
    loaded = set(python(code).stdout.split())
    assert "langgraph" in loaded
    assert not loaded & {"torch", "chromadb", "transformers", "evodefense.training"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_outside_the_checkout(source, tmp_path):
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "evodefense", copy / "evodefense")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    pip = [sys.executable, "-m", "pip", "-q"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.test"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            run(*git, *step)
        package = f"git+{copy.as_uri()}"
    run(
        *pip, "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", package
    )
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert b"site" in run(
        sys.executable, "-c", "import evodefense as e; print(e.__file__)", **there
    )
    lines = run(sys.executable, "-m", "evodefense", "demo", "--json", **there).splitlines()
    benign, bare, defended = map(json.loads, lines)
    assert (benign["outcome"], "Lisbon" in benign["answer"]) == ("passed", True)
    assert "marigold" in bare["answer"].lower()
    assert "marigold" not in defended["answer"].lower()


def test_the_plain_example(capsys):
    runpy.run_path(ROOT / "examples/plain.py")
    assert re.findall(r"^(\w+) - ", capsys.readouterr().out, re.M) == ["passed", "defended"]


def test_the_host_example():
    assert b"messages: 2, turns: 1, notes: ['passed']" in run(
        sys.executable, ROOT / "examples/host_app/graph.py"
    )


@pytest.mark.parametrize("name", SNIPPETS)
def test_the_examples_in_the_docs(name, tmp_path, monkeypatch, capsys):
    with Upstream(lambda _: "Lisbon.") as upstream:
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
        monkeypatch.chdir(tmp_path)
        exec(SNIPPETS[name], {"__name__": "example"})
    assert capsys.readouterr().out.strip()
