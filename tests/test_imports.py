"""Imports point one way, and the lesson can be copied out."""

import ast
import graphlib
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, SOURCES, arguments, finish, prepare, small_flags, start

NETWORK = ["loss", "cache", "moe", "model"]
LESSON = [*NETWORK, "bpe", "tokenizer", "data", "batches", "curriculum", "optim", "generate"]
ADD_ONS = ["hf", "scoring", "benchmarks", "recipes", "examples"]
COMMANDS = ["sample", "bench", "sweep", "eval_revisions", "publish"]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCES}


def imported(module):
    """Wherever in the file, also inside a function."""
    tree, names = ast.parse(MODULES[module].read_text("utf-8")), set()
    if module == "data":  # as a script, it hands over to its command
        assert ast.unparse(tree.body.pop().test) == "__name__ == '__main__'"
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


def top(module):
    return module.partition(".")[0]


LAYERS = [
    [*LESSON, "errors"],
    ["support"],
    ["devices"],
    ["formats"],
    ["config"],
    ["hf"],
    ["checkpoint"],
    ["ingest"],
    ["plan"],
    ["training"],
    ["runs"],
    ["scoring"],
    ["train"],
    ["benchmarks", "recipes", "examples"],
    [*COMMANDS, "__main__"],
]


def test_imports_point_one_way():
    needs = {module: imported(module) & MODULES.keys() for module in MODULES}
    graphlib.TopologicalSorter(needs).prepare()  # raises on a circle
    height = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    for module, others in needs.items():
        assert not {other for other in others if height[top(other)] > height[top(module)]}, module
        assert top(module) == "recipes" or "recipes" not in map(top, others), module
        assert not others & set(COMMANDS), module
        assert top(module) != "support" or {*map(top, others)} <= {"support", "errors"}, module
        if module.count(".") == 2:  # a recipe never needs another
            assert not [o for o in others if o.count(".") == 2 and o[:12] != module[:12]], module


def test_a_plain_run_loads_no_add_on(corpus, tmp_path):
    script = "import sys; sys.modules['matplotlib'] = None; import train; train.main(sys.argv[1:])"
    words = arguments(small_flags(corpus, tmp_path, tokenizer="bpe:270"))
    out, _ = finish(start("-c", script + "; print(*sys.modules)", *words))
    loaded = set(out.splitlines()[-1].split()) & MODULES.keys()
    assert "train" in loaded and not set(map(top, loaded)) & {*ADD_ONS, *COMMANDS}
    assert not {name.partition(".")[2] for name in loaded} & {
        "tables", "rows", "conversations", "shards", "migrate"
    }  # fmt: skip


def test_a_run_on_a_prepared_folder_loads_no_reader_of_files(corpus, tmp_path):
    script = "import sys; sys.modules['matplotlib'] = None; import train; train.main(sys.argv[1:])"
    words = arguments(small_flags(prepare(corpus, tmp_path / "data"), tmp_path / "run"))
    out, _ = finish(start("-c", script + "; print(*sys.modules)", *words))
    loaded = {name.partition(".")[2] for name in {*out.splitlines()[-1].split()} & MODULES.keys()}
    assert "store" in loaded
    assert not loaded & {"dividing", "survey", "marks", "textfiles", "prepare"}


@pytest.mark.parametrize("module", [*LESSON, "examples.plain"])
def test_the_lesson_needs_nothing_around_it(module):
    allowed = {*LESSON, "errors", "torch", "numpy", "tiktoken", "regex"}
    if module in NETWORK:
        allowed = {*NETWORK, "torch"}
    if module == "examples.plain":
        allowed = {"torch"}
    assert set(map(top, imported(module))) - sys.stdlib_module_names <= allowed


ALONE = """
import torch
from model import GPT, GPTConfig

model = GPT(GPTConfig(vocab_size=10, context=8, n_layer=1, n_head=2, n_embd=16, experts=4))
optimizer, ids = torch.optim.AdamW(model.parameters(), 0.01), torch.arange(9)
for _ in range(30):
    optimizer.zero_grad()
    model(ids[None, :-1], ids[None, 1:]).mean.backward()
    optimizer.step()
print(model(ids[None, :-1]).argmax(dim=2).tolist())
"""


def test_the_network_trains_in_an_empty_folder(tmp_path):
    for name in NETWORK:
        shutil.copy(MODULES[name], tmp_path)
    out = subprocess.check_output([sys.executable, "-E", "-c", ALONE], cwd=tmp_path, text=True)
    assert out == "[[1, 2, 3, 4, 5, 6, 7, 8]]\n"
