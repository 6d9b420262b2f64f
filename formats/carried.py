"""The code that a checkpoint carries if it is not GPT-2, as the Hub's custom models do.

That is model.py, the files that it imports, and formats/adapter.py. Given `trust_remote_code=True`,
`transformers` imports them as a package, so their imports of each other are made relative.
"""

import functools
import importlib
import re
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).parent.parent
ADAPTER = "modeling_flatgpt"
AUTO_MAP = {
    "AutoConfig": f"{ADAPTER}.FlatGPTConfig",
    "AutoModelForCausalLM": f"{ADAPTER}.FlatGPTForCausalLM",
}


def _read(path: Path) -> str:
    """An installed flatgpt has its own name in these imports: see support/wheel.py."""
    ours = "|".join(file.stem for file in ROOT.glob("*.py"))
    text = path.read_text("utf-8-sig")
    text = re.sub(rf"(?m)^( *)from (?:flatgpt\.)?({ours}) import ", r"\1from .\2 import ", text)
    return re.sub(rf"(?m)^( *)(?:from flatgpt )?import ({ours})\b", r"\1from . import \2", text)


def _gather() -> dict[str, str]:
    """Each file's name and source, from the adapter on through all that it imports."""
    sources = {ADAPTER: _read(ROOT / "formats/adapter.py")}
    while missing := {
        *re.findall(r"(?m)^ *from \.(?: import )?(\w+)", "\n".join(sources.values()))
    } - {*sources}:
        for name in sorted(missing):
            sources[name] = _read(ROOT / f"{name}.py")
            # `transformers` copies only the files that the adapter itself imports in this form.
            sources[ADAPTER] += f"from .{name} import __name__ as _\n"
    return sources


# Read now, while the files still hold what was imported. A later edit is not what is running.
SOURCES = _gather()


def write(folder: Path) -> None:
    for name, source in SOURCES.items():
        (folder / f"{name}.py").write_text(source, "utf-8")


def build(config: Any) -> Any:
    """The model that these files define. A program that patches model.py may be running another."""
    source = "\n".join(SOURCES.values())
    for line in re.findall(r"(?m)^ *(?:from ([\w.]+)|import ([\w., ]+))", source):
        for name in re.findall(r"(?<![\w.])\w+", " ".join(line)):
            if (ROOT / f"{name}.py").exists() or any(ROOT.glob(f"{name}/*.py")):
                raise ImportError(f"the model imports {name}, which is not carried")
    return _network().GPT(_network().GPTConfig(**vars(config)))


@functools.cache
def _network() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        package = sys.modules["flatgpt_carried"] = ModuleType("flatgpt_carried")
        package.__path__ = [folder]
        return importlib.import_module("flatgpt_carried.model")
