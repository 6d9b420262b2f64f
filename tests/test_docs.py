import re

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OF_OTHER_PROGRAMS = {
    "standalone",
    "nproc-per-node",
    "nnodes",
    "rdzv-backend",
    "rdzv-endpoint",
    "help",
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_flags_exist(page):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / target).exists()
    source = "".join(
        path.read_text(encoding="utf-8")
        for path in [*ROOT.glob("*.py"), *ROOT.glob("recipes/*.py")]
    )
    fields = {name.replace("_", "-") for name in re.findall(r"(\w+): .* = flag\(", source)}
    known = fields | set(re.findall(r'"--([a-z-]+)"', source)) | OF_OTHER_PROGRAMS
    assert set(re.findall(r"(?<![\w-])--(?:no-)?([a-z][a-z-]*)", text)) <= known
