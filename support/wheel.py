"""Build the wheel, in which `from model import GPT` becomes `from flatgpt.model import GPT`.

A checkout's files import each other by their plain names. Installed, those names would collide
with the user's own model.py or config.py. pyproject.toml hands this class to setuptools.
"""

import re
from pathlib import Path

from setuptools.command.build_py import build_py


class QualifyImports(build_py):
    def run(self) -> None:
        self.force = True  # never start from the copies of an earlier build
        super().run()
        if self.editable_mode:  # an editable install is the checkout itself
            return
        package = Path(self.build_lib, "flatgpt")
        ours = "|".join(path.stem for path in package.iterdir())
        for path in package.rglob("*.py"):
            text = path.read_text("utf-8")
            text = re.sub(rf"(?m)^( *from )(({ours})(\.\w+)* import )", r"\1flatgpt.\2", text)
            text = re.sub(rf"(?m)^( *)(import ({ours})( as \w+)?)$", r"\1from flatgpt \2", text)
            path.write_text(text, "utf-8")
        for name in "__init__.py", "py.typed":
            (package / name).touch()
