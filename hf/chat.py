"""The one template for conversations: as `transformers` takes it, and as ids with their targets.

    <|endoftext|>User:
    What is 1 plus 1?

    Assistant:
    It is 2.<|endoftext|>User: ...

It adds no token, so any GPT-2 can learn it.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data import Example
from tokenizer import Tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role | capitalize }}{{ ':\\n' + m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_CUE = "Assistant:\n"


class Turn(NamedTuple):
    role: str  # system, user, tool or assistant
    content: str
    learnt: bool = True  # of the assistant's turns, some files mark those that the loss leaves out


def encode(turns: Sequence[Turn], tokenizer: Tokenizer, cue: bool = False) -> Example:
    """The assistant's turns and their end tokens are the targets. A `cue` opens one more."""
    ids, is_target, text = [tokenizer.start], [False], ""
    for role, content, learnt in turns:
        if role != "assistant":
            text += f"{role.capitalize()}:\n{content}\n\n"
            continue
        # Encoded in one piece, as `transformers` does it.
        whole = [*tokenizer.encode(text + _CUE + content), tokenizer.end]
        asked = len(os.path.commonprefix([whole, tokenizer.encode(text + _CUE)]))
        ids += whole
        is_target += [False] * asked + [learnt] * (len(whole) - asked)
        text = ""
    rest = tokenizer.encode(text + _CUE * cue)
    return Example(np.array(ids + rest), np.array(is_target + [False] * len(rest)))
