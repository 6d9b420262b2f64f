"""A program written against a release keeps working: its names, arguments and flags all stay.

released.json is never edited to make this pass. A release only adds to it.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest
from helpers import parser_of

ROOT = Path(__file__).parent.parent
RELEASED = json.loads((ROOT / "tests/released.json").read_text("utf-8"))


def parameters(dotted):
    """As `name`, `name=default`, `*name` or `**name`, in their order."""
    module, *names = dotted.split(".")
    found = importlib.import_module(module)
    for name in names:
        found = getattr(found, name)
    spelled = []
    for p in inspect.signature(found).parameters.values():
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**", p.KEYWORD_ONLY: "*, "}.get(p.kind, "")
        simple = isinstance(p.default, int | float | str | tuple | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if simple else "=..."
        spelled.append(stars + p.name + default)
    return spelled


def flags(command):
    """Each flag or positional argument: how many values it takes, of what type, and its choices."""
    return {
        name: [action.nargs, getattr(action.type, "__name__", None), action.required]
        + list(action.choices or [])
        for action in parser_of(command)._actions
        for name in action.option_strings or [action.dest]
    }


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_keeps_its_parameters(name):
    then, now = RELEASED["names"][name], parameters(name)
    if name == "config.Settings":  # where a rule decides, the default was only a placeholder
        left_open = {p.removesuffix("=None") for p in now if p.endswith("=None")}
        then = [f"{p.split('=')[0]}=None" if p.split("=")[0] in left_open else p for p in then]
    assert now[: len(then)] == then
    assert all("=" in added or added.startswith("**") for added in now[len(then) :])


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags(command):
    then, now = RELEASED["commands"][command], flags(command)
    for name, (values, kind, required, *choices) in then.items():
        assert now[name][:2] == [values, kind], name
        assert required or not now[name][2], name
        assert set(now[name][3:]) >= set(choices) if choices else not now[name][3:], name
    assert not [name for name in now.keys() - then.keys() if now[name][2]]


def test_the_presets_stay():
    assert importlib.import_module("config").PRESETS.keys() >= set(RELEASED["presets"])


def test_the_docs_list_every_public_name():
    section = (ROOT / "docs/install.md").read_text("utf-8").split("| Public names |")[1]
    lines = [re.findall(r"`(\w+)`", line) for line in re.findall(r"^\| `.*", section, re.MULTILINE)]
    listed = {f"{module}.{name}" for module, *names in lines for name in names}
    assert listed == {name for name in RELEASED["names"] if name.count(".") == 1} | {
        "errors.UserError"
    }
    assert issubclass(importlib.import_module("errors").UserError, Exception)
