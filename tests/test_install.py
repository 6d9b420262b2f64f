"""The wheel and its command, and the shape of the imports that they depend on."""

import ast
import graphlib
import os
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, SMALL, arguments, column

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in [*ROOT.glob("*.py"), *ROOT.glob("recipes/*.py")]
}


def run(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, encoding="utf-8", **options)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A wheel built from a copy of the checkout, and installed into a folder of its own."""
    folder = tmp_path_factory.mktemp("with spaces")
    shutil.copytree(ROOT / "recipes", folder / "source/recipes")
    for path in filter(os.path.isfile, ROOT.iterdir()):
        shutil.copy(path, folder / "source")
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index"]
    run(*pip, "wheel", *offline, "--no-build-isolation", "./source", cwd=folder, check=True)
    [wheel] = folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name for name in names if ".dist-info/" not in name} == {
        f"flatgpt/{path.relative_to(ROOT).as_posix()}" for path in MODULES.values()
    }
    run(*pip, "install", *offline, "--target", folder / "site", wheel, check=True)
    return folder / "site"


def test_the_command_works_among_files_with_our_names(site, corpus, tmp_path):
    for name in "model", "train", "config", "errors":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not ours')")
    shutil.copytree(corpus, tmp_path / "data")
    there = dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"})

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = run(*torchrun, "-m", "flatgpt", "train", "--data", "data", *arguments(SMALL), **there)
    assert "next: flatgpt sample runs/tiny" in done.stderr
    assert column(tmp_path / "runs/tiny", "step") == [1, 2, 3, 4, 5, 6]
    command = site / "bin/flatgpt"
    assert run(command, "sample", "runs/tiny", "--prompt", "é", **there).stdout.startswith("é")
    done = run(command, "molecules", "train", **there)
    assert done.returncode == 1
    assert done.stderr == "error: give --data, a folder from: flatgpt molecules prepare\n"


def test_every_command_has_its_help(monkeypatch, capsys):
    dispatcher = runpy.run_path(ROOT / "__main__.py")
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in dispatcher["COMMANDS"]:
        monkeypatch.setattr(sys, "argv", ["flatgpt", name, "--help"])
        with pytest.raises(SystemExit, match="0"):
            dispatcher["main"]()
        assert capsys.readouterr().out.startswith(f"usage: flatgpt {name} ")


def test_imports_point_one_way():
    needs = {}
    for module, path in MODULES.items():
        names = set()
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        needs[module] = names & MODULES.keys()
        assert module.startswith("recipes") or not any("recipes" in name for name in names)
    graphlib.TopologicalSorter(needs).prepare()  # raises on a cycle
