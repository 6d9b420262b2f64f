"""The wheel: a command, and a library."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, SMALL, SOURCES, arguments, column


def run(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, encoding="utf-8", **options)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A wheel built from a copy of the checkout, and installed into a folder of its own."""
    folder = tmp_path_factory.mktemp("with spaces")
    left_out = shutil.ignore_patterns(".*", "runs", "data", "build", "*.egg-info")
    shutil.copytree(ROOT, folder / "source", ignore=left_out)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index"]
    run(*pip, "wheel", *offline, "--no-build-isolation", "./source", cwd=folder, check=True)
    [wheel] = folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    ours = [path.relative_to(ROOT).as_posix() for path in SOURCES if "examples" not in path.parts]
    assert {name for name in names if ".dist-info/" not in name} == {
        f"flatgpt/{name}" for name in [*ours, "__init__.py", "py.typed"]
    }
    run(*pip, "install", *offline, "--target", folder / "site", wheel, check=True)
    return folder / "site"


@pytest.fixture
def there(site, tmp_path):
    """How to run in a user's folder, which has a file of its own for each of our names."""
    for name in {path.relative_to(ROOT).with_suffix("").parts[0] for path in SOURCES}:
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not ours')")
    return dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"})


def test_every_name_imports_under_flatgpt(site, there, tmp_path):
    released = json.loads((ROOT / "tests/released.json").read_text("utf-8"))["names"]
    lines = ["from flatgpt.{} import {}".format(*name.split(".")) for name in released]
    modules = [
        path.relative_to(site).with_suffix("").parts for path in site.glob("flatgpt/**/*.py")
    ]
    lines += [f"import {'.'.join(parts)}" for parts in modules]
    lines.append("import sys; print(sys.modules[GPT.__module__].__file__)")
    done = run(sys.executable, "-c", "\n".join(lines), **there)
    assert done.stdout == f"{site / 'flatgpt/model.py'}\n", done.stderr


def test_the_command_works_among_files_with_our_names(site, there, corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / "data")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = run(*torchrun, "-m", "flatgpt", "train", "--data", "data", *arguments(SMALL), **there)
    assert "next: flatgpt sample runs/tiny" in done.stderr and "plain code" not in done.stderr
    assert column(tmp_path / "runs/tiny", "step") == [1, 2, 3, 4, 5, 6]
    command = site / "bin/flatgpt"
    assert run(command, "sample", "runs/tiny", "--prompt", "é", **there).stdout.startswith("é")
    done = run(command, "molecules", "train", **there)
    assert done.returncode == 1
    assert (
        done.stderr == "error: stdlib is not a folder from: flatgpt molecules prepare; see --data\n"
    )


def test_every_command_has_its_help(monkeypatch, capsys):
    dispatcher = runpy.run_path(ROOT / "__main__.py")
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in dispatcher["COMMANDS"]:
        monkeypatch.setattr(sys, "argv", ["flatgpt", name, "--help"])
        with pytest.raises(SystemExit, match="0"):
            dispatcher["main"]()
        assert capsys.readouterr().out.startswith(f"usage: flatgpt {name} ")
