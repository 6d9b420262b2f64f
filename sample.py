"""Let a model continue a prompt, answer a file of them, or hold a conversation."""

import argparse
import codecs
import itertools
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import checkpoint
from checkpoint import is_hub_id
from config import Parser, given_flags
from core.console import StatusLine, say, warn
from devices import PRECISIONS, choose_machine
from errors import UserError, run_command
from generate import Sampling, generation_batch, next_tokens
from hf import chat
from hf.chat import Turn
from ingest.prompts import Prompt, read_prompts
from ingest.rows import as_condition, load_array
from tokenizer import Tokenizer

SEPARATOR = "-" * 40
Conditions = list[np.ndarray]


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add, yes_or_no = parser.add_argument, argparse.BooleanOptionalAction
    add("model", metavar="MODEL", help="a run, a checkpoint or a Hub id")
    add("--prompt", action="extend", nargs="+", help="the text to continue; several make a batch")
    add("--prompts", type=Path, metavar="FILE", help="answer each line or row of a file, as JSONL")
    add(
        "--chat", action=yes_or_no,
        help="hold a conversation, one line a turn; --no-chat gives a chat model plain text",
    )  # fmt: skip
    add("--system", default="", metavar="TEXT", help="a system turn to open conversations with")
    add("--samples", type=int, default=1, metavar="N", help="continuations of each prompt")
    add("--stop", action="extend", nargs="+", default=[], help="end before any of these texts")
    add("--condition", type=Path, metavar="FILE.npy", help="a vector, a matrix, or several")
    add(
        "--start-token", action=yes_or_no,
        help="put the start token before the prompt (default: if the model was trained on rows)",
    )  # fmt: skip
    add("--device", default="auto", help="cuda, mps or cpu")
    add("--precision", default="fp32", choices=list(PRECISIONS), help="(default: fp32)")
    add(
        "--allow-changed-code",
        action="store_true",
        help="use the weights although the model's code has changed",
    )
    parser.add_flags(Sampling)
    args = parser.parse_args(argv)
    sampling = Sampling(**given_flags(args, Sampling))
    if args.samples < 1:
        raise UserError("--samples must be at least 1")
    if args.prompt and args.prompts:
        raise UserError("give --prompt or --prompts, not both")
    asked = list(read_prompts(args.prompts)) if args.prompts else []
    machine = choose_machine(args.device, args.precision)
    loaded = checkpoint.load(args.model, allow_changed_code=args.allow_changed_code)
    say(f"using {args.model if is_hub_id(args.model) else loaded.folder}")
    conditions = _read_conditions(args.condition, loaded)
    writer = _Writer(loaded, sampling, args)
    if args.chat and not loaded.notes.get("chat"):
        warn("this model was not trained on conversations, so it may not answer or stop")
    converses = args.chat and not (args.prompt or args.prompts)
    if len(conditions) > 1 and (converses or args.prompts):
        raise UserError("with --chat or --prompts, --condition should hold a single condition")

    with machine.evaluating(loaded.model.to(machine.device)):
        if args.prompts:
            _answer_all(writer, [a for a in asked for _ in range(args.samples)], conditions)
        elif converses:
            _converse(writer, conditions)
        else:
            texts = [_typed(text) for text in args.prompt or [""]]
            conditions = [c for c in conditions for _ in range(args.samples)]
            repeated = [text for text in texts for _ in range(len(conditions) or args.samples)]
            _continue_all(writer, repeated, conditions * len(texts))


class TextStream:
    """Turns one sequence's tokens into text that is safe to show: never half a character, and
    never the beginning of what may turn out to be a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self.tokenizer, self.stops = tokenizer, [stop for stop in stops if stop]
        self.done = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def add(self, token: int) -> str:
        if self.done or token == self.tokenizer.end:
            return self.finish()
        text = self._held + self._decoder.decode(self.tokenizer.tokens[token])
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.done, self._held = True, ""
            return text[: min(found)]
        safe = max(0, len(text) + 1 - max(map(len, self.stops), default=1))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        rest, self._held, self.done = self._held, "", True
        return rest


class _Writer:
    """A model, and how the command line says to prompt it."""

    def __init__(self, loaded: checkpoint.Checkpoint, sampling: Sampling, args: Any) -> None:
        self.model, self.tokenizer, self.sampling = loaded.model, loaded.tokenizer, sampling
        self.stops = args.stop
        self.system = [Turn("system", _typed(args.system))] if args.system else []
        self.chats = loaded.notes.get("chat", False) if args.chat is None else args.chat
        usual = self.tokenizer.start != self.tokenizer.end or bool(args.condition)
        self.opens = args.start_token
        if self.opens is None:
            self.opens = loaded.notes.get("start_token", usual)
        self.seeds = itertools.count(sampling.seed)  # so that no two batches draw alike

    def ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str) and not self.chats:
            opening = [self.tokenizer.start] if self.opens or not prompt else []
            return opening + self.tokenizer.encode(prompt)
        turns = [Turn("user", prompt)] if isinstance(prompt, str) else prompt
        system = [] if turns[0].role == "system" else self.system
        return chat.encode(system + turns, self.tokenizer, cue=True).ids.tolist()

    def write(self, prompts: Sequence[Prompt], conditions: Conditions, show: bool) -> list[str]:
        """Each prompt's continuation. The first can be shown as it is written."""
        ids, context = [self.ids(prompt) for prompt in prompts], self.model.config.context
        if max(map(len, ids)) > context:
            warn(f"the model sees only the last {context} tokens of the prompt")
        streams, texts = [TextStream(self.tokenizer, self.stops) for _ in ids], [""] * len(ids)

        def add(pieces: list[str]) -> None:
            print(pieces[0] * show, end="", flush=True)
            texts[:] = [text + piece for text, piece in zip(texts, pieces, strict=True)]

        sampling = replace(self.sampling, seed=next(self.seeds) % 2**63)
        for tokens in next_tokens(self.model, self.tokenizer, ids, sampling, conditions):
            add([stream.add(token) for stream, token in zip(streams, tokens, strict=True)])
            if all(stream.done for stream in streams):
                break
        add([stream.finish() for stream in streams])
        return texts


def _continue_all(writer: _Writer, prompts: list[str], conditions: Conditions) -> None:
    shown = [""] * len(prompts) if writer.chats else prompts  # an answer stands alone
    print(shown[0], end="", flush=True)
    written = writer.write(prompts, conditions, show=True)
    print()
    for prompt, text in zip(shown[1:], written[1:], strict=True):
        print(SEPARATOR, prompt + text, sep="\n")


def _answer_all(
    writer: _Writer, asked: list[tuple[dict[str, Any], Prompt]], conditions: Conditions
) -> None:
    size = generation_batch(writer.model)
    name = "answer"
    while any(name in row for row, _ in asked):
        name = f"model_{name}"
    with StatusLine(silent=sys.stdout.isatty()) as status:
        for start in range(0, len(asked), size):
            status.show(f"answered {start:,} of {len(asked):,}", start / len(asked))
            rows, prompts = zip(*asked[start : start + size], strict=True)
            answers = writer.write(prompts, conditions * len(rows), show=False)
            for row, answer in zip(rows, answers, strict=True):
                print(json.dumps(row | {name: answer}, ensure_ascii=False, default=str), flush=True)


def _converse(writer: _Writer, conditions: Conditions) -> None:
    context, turns = writer.model.config.context, list[Turn]()
    room = context - min(writer.sampling.max_tokens, context // 4)
    if on_terminal := sys.stdin.isatty():
        say("type a line and press Enter; Ctrl-D ends the conversation")
    while True:
        print("> " * on_terminal, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if text := _typed(line).lstrip("\ufeff").rstrip("\r\n"):
            turns.append(Turn("user", text))
            while len(turns) > 1 and len(writer.ids(turns)) > room:
                del turns[:2]  # the oldest question and its answer
            turns.append(Turn("assistant", writer.write([turns], conditions, show=True)[0]))
            print(flush=True)


def _typed(text: str) -> str:
    return os.fsencode(text).decode(errors="replace")


def _read_conditions(path: Path | None, loaded: checkpoint.Checkpoint) -> Conditions:
    width = loaded.model.config.condition_width
    if path is None:
        if width:
            raise UserError(f"this model needs --condition FILE.npy, with vectors of width {width}")
        return []
    if not width:
        raise UserError("this model takes no condition; leave out --condition")
    array = load_array(path)
    # To a model that has only seen single vectors, a matrix is several conditions.
    several = array.ndim == 3 or (array.ndim == 2 and loaded.notes.get("one_vector"))
    stack = array if several and len(array) else [array]
    conditions = [as_condition(item, f"{path}, condition {n}") for n, item in enumerate(stack, 1)]
    if array.shape[-1] != width:
        raise UserError(f"{path} has vectors of width {array.shape[-1]}; the model needs {width}")
    return conditions


if __name__ == "__main__":
    run_command(main)
