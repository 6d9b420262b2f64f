"""A program that follows a release's docs keeps working: its names, arguments and flags all stay.

Something leaves released.json only with an entry in CHANGELOG.md.
"""

import importlib
import inspect
import json
import re

import pytest
from helpers import ROOT, parser_of

from config import PRESETS

RELEASED = json.loads((ROOT / "tests/released.json").read_text("utf-8"))


@pytest.mark.parametrize("dotted", RELEASED["names"])
def test_a_public_name_keeps_its_arguments(dotted):
    module, name = dotted.split(".")
    found = getattr(importlib.import_module(module), name)
    if arguments := RELEASED["names"][dotted].split():
        inspect.signature(found).bind(**dict.fromkeys(arguments))


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags(command):
    flags = re.sub("^train", RELEASED["commands"]["train"], RELEASED["commands"][command])
    assert set(flags.split()) <= set(re.findall(r"--[\w-]+", parser_of(command).format_help()))


def test_the_presets_stay():
    assert PRESETS.keys() >= set(RELEASED["presets"])


def test_the_docs_list_every_public_name():
    section = (ROOT / "docs/install.md").read_text("utf-8").split("| Public names |")[1]
    lines = [re.findall(r"`(\w+)`", line) for line in re.findall(r"^\| `.*", section, re.MULTILINE)]
    assert {f"{module}.{name}" for module, *names in lines for name in names} == {
        *RELEASED["names"]
    }
