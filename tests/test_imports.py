"""Imports point one way, and the lesson can be copied out."""

import ast
import graphlib
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, SOURCES

NETWORK = ["loss", "cache", "moe", "model"]
LESSON = [*NETWORK, "bpe", "tokenizer", "data", "batches", "curriculum", "optim", "generate"]
# A file imports only from its own folder, and from what stands before it here.
ORDER = [
    "errors", "config", *LESSON, "speedups", "support", "devices", "hf", "checkpoint", "ingest",
    "plan", "runs", "scoring", "sample", "train", "benchmarks", "bench", "sweep", "eval_revisions",
    "publish", "recipes", "examples", "__main__",
]  # fmt: skip
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCES}


def imported(module):
    """Wherever in the file, also inside a function."""
    tree, names = ast.parse(MODULES[module].read_text("utf-8")), set()
    if module == "data":  # as a script, it hands over to ingest/
        assert ast.unparse(tree.body.pop().test) == "__name__ == '__main__'"
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


def top(module):
    return module.partition(".")[0]


def test_imports_follow_the_order():
    assert set(ORDER) == set(map(top, MODULES))
    needs = {module: imported(module) & MODULES.keys() for module in MODULES}
    for module, others in needs.items():
        assert not [o for o in others if ORDER.index(top(o)) > ORDER.index(top(module))], module
        if module.count(".") == 2:  # a recipe never needs another
            assert not [o for o in others if o.count(".") == 2 and o[:12] != module[:12]], module
    graphlib.TopologicalSorter(needs).prepare()  # raises on a cycle within a folder


@pytest.mark.parametrize("module", [*LESSON, "examples.plain"])
def test_the_lesson_needs_nothing_around_it(module):
    allowed = {*LESSON, "config", "errors", "torch", "numpy", "tiktoken", "regex"}
    if module in NETWORK:
        allowed = {*NETWORK, "torch"}
    if module == "examples.plain":
        allowed = {"torch"}
    assert set(map(top, imported(module))) - sys.stdlib_module_names <= allowed
    assert "config.Settings" not in imported(module)


ALONE = """
import torch
from loss import Targets
from model import GPT, GPTConfig

model = GPT(GPTConfig(vocab_size=10, context=8, n_layer=1, n_head=2, n_embd=16, experts=4))
optimizer, ids = torch.optim.AdamW(model.parameters(), 0.01), torch.arange(9)
targets = Targets.of(ids[None, 1:])
for _ in range(30):
    optimizer.zero_grad()
    model(ids[None, :-1], targets).objective().backward()
    optimizer.step()
print(model(ids[None, :-1]).argmax(dim=2).tolist())
"""


def test_the_network_trains_in_an_empty_folder(tmp_path):
    for name in NETWORK:
        shutil.copy(MODULES[name], tmp_path)
    out = subprocess.check_output([sys.executable, "-E", "-c", ALONE], cwd=tmp_path, text=True)
    assert out == "[[1, 2, 3, 4, 5, 6, 7, 8]]\n"
