"""The docs' links lead to what they name, and their commands and flags exist.

When code has moved, `python tests/test_docs.py` renumbers the links to its lines.
"""

import ast
import importlib
import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OF_TORCHRUN = {"standalone", "nproc-per-node", "nnodes", "rdzv-backend", "rdzv-endpoint"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def line_of(name, path):
    node = ast.parse(path.read_text("utf-8"))
    for part in name.split("."):
        [node] = [child for child in node.body if getattr(child, "name", "") == part]
    return node.lineno


def renumbered(page):
    return re.sub(
        r"\[`([\w.]+)`\]\((\S+?\.py)#L\d+\)",
        lambda m: f"[`{m[1]}`]({m[2]}#L{line_of(m[1], page.parent / m[2])})",
        page.read_text("utf-8"),
    )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_page
def test_links_lead_to_what_they_name(page):
    text = page.read_text("utf-8")
    assert text == renumbered(page), "run: python tests/test_docs.py"
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or target.suffix == ".py" or anchor in anchors(target)


@each_page
def test_flags_exist(page):
    files = [*ROOT.glob("*.py"), *ROOT.glob("recipes/*.py")]
    source = "".join(path.read_text("utf-8") for path in files)
    fields = {name.replace("_", "-") for name in re.findall(r"(\w+): .* = flag\(", source)}
    known = fields | set(re.findall(r'"--([a-z-]+)"', source)) | OF_TORCHRUN | {"help", "deps"}
    assert set(re.findall(r"(?<![\w-])--(?:no-)?([a-z][a-z-]*)", page.read_text("utf-8"))) <= known


def commands():
    """Our commands in the docs' shell blocks, as (module, arguments)."""
    text = "".join(page.read_text("utf-8") for page in PAGES)
    for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines():
        words = shlex.split(line, comments=True)
        for place, word in enumerate(words if line.startswith(("python", "torch", "flat")) else []):
            if word == "flatgpt":
                name = words[place + 1].replace("-", "_")
                module = name if (ROOT / f"{name}.py").exists() else f"recipes.{name}"
                yield module, words[place + 2 :]
            elif word.startswith("recipes.") or re.fullmatch(r"\w+\.py", word):
                module = "prepare" if word == "data.py" else word.removesuffix(".py")
                yield module, words[place + 1 :]


def test_commands_are_understood(monkeypatch):
    from config import PRESETS
    from flags import Parser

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
    assert [p.name for p in ROOT.glob("*.py") if not re.search(rf"[`\[]{p.stem}\b", readme)] == []


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(renumbered(page), encoding="utf-8")
