"""The docs' links lead to what they name, and their commands and flags exist."""

import ast
import importlib
import re
import runpy
import shlex
from pathlib import Path

import pytest
from helpers import SOURCES, parser_of

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def defines(path, name):
    node = ast.parse(path.read_text("utf-8"))
    for part in name.split("."):
        node = next((n for n in getattr(node, "body", []) if getattr(n, "name", "") == part), None)
    return node is not None


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_page
def test_links_lead_to_what_they_name(page):
    text = page.read_text("utf-8")
    for name, file in re.findall(r"\[`([\w.]+)`\]\((\S+?\.py)\)", text):
        assert name.endswith(".py") or defines(page.parent / file, name), name
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)  # so none is pinned to a line


# The commands whose flags a page's prose may name. A whole command line is checked further down.
RECIPE_VERBS = ["prepare", "train", "generate", "score", "demo"]
SUBJECTS = {
    "README.md": ["train", "eval-revisions"],
    "changing.md": ["sweep"],
    "conditions.md": ["train", "sample", "molecules prepare"],
    "data.md": ["train", "prepare"],
    "evaluation.md": ["eval-revisions"],
    "exercises.md": [],
    "install.md": ["train", "eval-revisions"],
    "performance.md": ["bench", "sweep", "sample"],
    "studies.md": ["sweep"],
    "tour.md": ["train", "sample"],
    "training.md": ["train", "sample"],
    "using.md": ["sample", "publish"],
    **{
        f"{r}.md": [f"{r} {verb}" for verb in RECIPE_VERBS]
        for r in ("molecules", "music", "speech")
    },
}


@each_page
def test_flags_belong_to_the_pages_commands(page):
    known = {name for c in SUBJECTS[page.name] for name in parser_of(c)._option_string_actions}
    prose = re.sub(r"```.*?```|`pip .*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", prose)) <= known


def commands():
    """Our commands in the docs' shell blocks, as (module, arguments)."""
    modules = runpy.run_path(ROOT / "__main__.py")["COMMANDS"]
    text = "".join(page.read_text("utf-8") for page in PAGES)
    for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines():
        words = shlex.split(line, comments=True)
        for place, word in enumerate(words if line.startswith(("python", "torch", "flat")) else []):
            if word == "flatgpt":
                yield modules[words[place + 1]][0], words[place + 2 :]
            elif word.startswith("recipes."):
                yield f"{word}.__main__", words[place + 1 :]
            elif re.fullmatch(r"\w+\.py", word):
                yield "ingest.folders" if word == "data.py" else word[:-3], words[place + 1 :]


def test_commands_are_understood(monkeypatch):
    from config import PRESETS
    from support.flags import Parser

    class Understood(Exception):
        pass

    def parse_and_stop(parser, words, namespace=None):
        args, unknown = parse(parser, words, namespace)
        if "verb" in args:
            return args, unknown
        assert not unknown
        assert getattr(args, "preset", "cpu") in [*PRESETS, "cpu", "full"]
        raise Understood

    parse, found = Parser.parse_known_args, list(commands())
    monkeypatch.setattr(Parser, "parse_known_args", parse_and_stop)
    assert len(found) > 50
    for module, words in found:
        with pytest.raises(Understood):
            importlib.import_module(module).main(words)


def test_the_readmes_map_has_every_file():
    readme = (ROOT / "README.md").read_text("utf-8")
    tops = {path.relative_to(ROOT).with_suffix("").parts[0] for path in SOURCES}
    assert [name for name in tops if not re.search(rf"[`\[]{name}\b", readme)] == []
