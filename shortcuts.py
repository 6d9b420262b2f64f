"""When a shortcut may stand in for the plain code: only while nobody has edited that code.

The chunked loss (loss.py), the KV cache (cache.py) and the fast experts (moe.py) give the plain
code's numbers sooner. But each was written for this very model, and would silently ignore, or
break, some edit of it. Trying them on a few inputs cannot rule that out. So the rule is exact: the
functions that Python is about to run must be the shipped ones, apart from comments and layout, and
the model must be made of the shipped layers, with no hooks. An edit then costs only speed.
"""

import ast
import functools
import inspect
import sys
import textwrap
import zlib
from types import CodeType
from typing import Any
from weakref import WeakSet

from torch import nn

import cache
import loss
import model as gpt2
import moe

# The code from ids to logits, by its names in model.py; and the two methods that make the loss.
_LAYERS = ["GPT", "Block", "SelfAttention", "CrossAttention", "MLP", "Linear"]
_LOGITS = [*_LAYERS, "attention", "split_heads", "join_heads", "prepare_condition"]
_LOSS = ["losses", "cross_entropy"]
# The checksums of the shipped code. After a change of our own, the tests give the new ones.
SHIPPED_LOGITS = 940935795
SHIPPED_REST = 1366625655

_TORCH_LAYERS = nn.Embedding, nn.LayerNorm, nn.Dropout, nn.Linear, nn.ModuleList
_told: WeakSet[nn.Module] = WeakSet()


def allowed(model: gpt2.GPT) -> bool:
    """Whether shortcuts may serve this model. If the rule says no, one line says why."""
    if model.shortcuts is not None:  # the user's --shortcuts or --no-shortcuts
        return model.shortcuts
    edit = find_edit(model)
    if edit and model not in _told:
        _told.add(model)
        print(
            f"{edit}, so the plain code runs, without the chunked loss, the KV cache or the fast "
            "experts; if the edit cannot affect those, --shortcuts turns them on",
            file=sys.stderr,
        )
    return not edit


def find_edit(model: nn.Module) -> str:
    """How this model differs from the shipped one, in words; "" if it does not."""
    if rest_checksum() != SHIPPED_REST or not makes_gpt2s_logits():
        return "the model's code has been edited"
    shipped = {*_TORCH_LAYERS, *_named(gpt2, _LAYERS), moe.MixtureOfExperts, moe.ExpertLinear}
    seen = set()
    for name, layer in model.named_modules(prefix="model", remove_duplicate=False):
        if type(layer) not in shipped or layer in seen:
            return f"{name} has been replaced"
        if changes := patches(layer):
            return f"{name} has {changes[0]}"
        seen.add(layer)
    return ""


def patches(layer: nn.Module) -> list[str]:
    """The hooks that run with this layer, and the methods that it has of its own."""
    found = [f"its own {name}" for name in vars(layer) if callable(getattr(type(layer), name, 0))]
    for kind in "forward", "forward_pre", "backward", "backward_pre":
        if getattr(layer, f"_{kind}_hooks") or getattr(nn.modules.module, f"_global_{kind}_hooks"):
            found.append(f"a {kind} hook")
    return found


def makes_gpt2s_logits() -> bool:
    """Whether the code from ids to logits is the shipped code, whatever has become of the loss."""
    torch_is_patched = any(
        getattr(kind.forward, "__globals__", {}).get("__package__") != "torch.nn.modules"
        for kind in _TORCH_LAYERS
    )
    return logits_checksum() == SHIPPED_LOGITS and not torch_is_patched


def logits_checksum() -> int:
    return _checksum(_named(gpt2, _LOGITS))


def rest_checksum() -> int:
    """Of the loss, of the plain experts, and of the shortcuts themselves."""
    return _checksum([
        *_named(gpt2.GPT, _LOSS), gpt2.chunked_cross_entropy, cache.Cache,
        loss._Chunked, loss._loss_and_gradient, moe.MixtureOfExperts, moe.expert_mlp,
        moe.mix_fast, moe._one_after_another, moe._in_one_kernel,
    ])  # fmt: skip


def _named(owner: Any, names: list[str]) -> list[Any]:
    return [getattr(owner, name, None) for name in names]


def _checksum(definitions: list[Any]) -> int:
    """Of functions and classes as they are now, so a method that was patched in counts too."""
    spelled = ""
    for definition in definitions:
        members = vars(definition) if isinstance(definition, type) else {"": definition}
        for name, member in members.items():
            function = getattr(member, "fget", getattr(member, "__func__", member))
            is_pythons = name.startswith("__annotate")  # Python 3.14 adds this one to classes
            if inspect.isfunction(function) and name not in _LOSS and not is_pythons:
                spelled += _syntax(function.__code__)
    return zlib.crc32(spelled.encode())


@functools.cache
def _syntax(code: CodeType) -> str:
    """A function's syntax tree as text, without its docstring, and alike in every Python."""
    try:
        # A method's source is indented, which Python accepts only inside a block.
        tree = ast.parse("if True:\n" + textwrap.indent(inspect.getsource(code), " "))
    except (OSError, SyntaxError):  # it was typed at a prompt, say, and so is not ours
        return "unknown"
    return _spell(tree)


def _spell(node: Any) -> str:
    if isinstance(node, list):
        return "".join(map(_spell, node))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
        return ""
    if not isinstance(node, ast.AST):
        return f"{node!r} "
    fields = [f"{name}({_spell(v)})" for name, v in ast.iter_fields(node) if v not in (None, [])]
    return f"{type(node).__name__}({''.join(fields)})"


# Read the source now, while the files still hold what was imported. A later edit is not running.
logits_checksum()
rest_checksum()
