"""A conversation as ids with their targets. Unless the tokenizer has a template, this is ours:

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
from errors import explained
from formats.vocabulary import LibraryTokenizer
from tokenizer import Tokenizer

_CUE = "Assistant:\n"


class Turn(NamedTuple):
    role: str  # system, user, tool or assistant
    content: str
    learnt: bool = True  # of the assistant's turns, some files mark those that the loss leaves out


def encode(turns: Sequence[Turn], tokenizer: Tokenizer, cue: bool = False) -> Example:
    """The assistant's turns and their end tokens are the targets. A `cue` opens one more."""
    if isinstance(tokenizer, LibraryTokenizer) and tokenizer.chat_template:
        return _in_own_template(turns, tokenizer, cue)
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


def _in_own_template(turns: Sequence[Turn], tokenizer: LibraryTokenizer, cue: bool) -> Example:
    """An answer's targets are what it adds to the turns before it and their cue."""
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]

    def render(n_turns: int, cue: bool) -> str:
        return tokenizer.theirs.apply_chat_template(
            messages[:n_turns], add_generation_prompt=cue, tokenize=False
        )

    encode = tokenizer.reading_ends.encode
    with explained("the model's chat template fails here"):  # as for a role that it lacks
        ids = encode(render(len(turns), cue))
        is_target = np.zeros(len(ids), bool)
        for n, turn in enumerate(turns):
            if turn.role == "assistant" and turn.learnt and not cue:
                asked = len(os.path.commonprefix([ids, encode(render(n, True))]))
                answered = encode(render(n + 1, False).rstrip())  # up to the answer's end token
                if answered != ids[: len(answered)]:
                    raise ValueError("it rewrites earlier answers, so give one answer in each row")
                is_target[asked : len(answered)] = True
    return Example(np.array(ids), is_target)
