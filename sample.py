"""Let a model continue a prompt, answer a file of them, or hold a conversation."""

import codecs
import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

import checkpoint
from checkpoint import Checkpoint
from config import RENAME, Reading
from devices import PRECISIONS, choose_machine
from errors import UserError, run_command
from formats import chat
from formats.chat import Turn
from generate import Sampling, generation_batch, next_tokens
from ingest.conversations import Prompt, read_prompts
from ingest.rows import as_condition, load_array
from support.console import StatusLine, say, warn
from support.flags import Flags, Parser, flag, given_flags
from tokenizer import Tokenizer

SEPARATOR = "-" * 40
Conditions = list[np.ndarray]


@dataclass(frozen=True)
class Asking(Flags, Sampling):
    max_tokens: int = flag(Sampling.max_tokens, "the most tokens to write", group="sampling")
    temperature: float = flag(
        Sampling.temperature, "0 always takes the likeliest token; 1 follows the model"
    )
    top_k: int = flag(0, "choose among this many likeliest tokens (0: all)")
    top_p: float = flag(1.0, "choose among the fewest tokens with this much probability", most=1)
    seed: int = flag(0, "the same seed gives the same text", below=2**63)
    repetition_penalty: float = flag(
        1.0, "above 1, as in 1.2, tokens that have occurred become less likely", above=0
    )
    samples: int = flag(1, "continuations of each prompt", least=1)
    prompts: Path | None = flag(
        None, "answer each line or row of this file, as JSONL", group="prompting"
    )
    rename: tuple[str, ...] = flag((), RENAME)
    chat: bool | None = flag(
        None, "hold a conversation, one line a turn; --no-chat gives a chat model plain text"
    )
    system: str = flag("", "a system turn to open conversations with")
    condition: Path | None = flag(None, "a .npy file with a vector, a matrix, or several")
    start_token: bool | None = flag(
        None, "put the start token before the prompt (default: if the model was trained on rows)"
    )
    allow_changed_code: bool = flag(
        False, "use the weights although the model's code has changed", group="model"
    )
    shortcuts: bool = flag(True, "use the KV cache, if it gives this model's logits")
    cuda_graphs: bool = flag(False, "on CUDA, replay each token's kernels as one graph")
    device: str = flag("auto", "cuda, mps or cpu")
    precision: str = flag("fp32", "16 bits are faster and less exact", choices=list(PRECISIONS))


def stream(tokens: Iterable[int], tokenizer: Tokenizer, stops: Sequence[str]) -> Iterator[str]:
    """One sequence's text up to its end, in pieces that are safe to show: never half a character,
    and never the beginning of what may turn out to be a stop string."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    held = ""
    for token in tokens:
        if token == tokenizer.end:
            break
        held += decoder.decode(tokenizer.tokens[token])
        if found := [held.index(stop) for stop in stops if stop and stop in held]:
            held = held[: min(found)]
            break
        while len(held) >= max([1, *map(len, stops)]):  # no stop string begins at its first letter
            yield held[0]
            held = held[1:]
    yield held


class Writer:
    """A model, and how the command line says to prompt it."""

    def __init__(self, loaded: Checkpoint, asking: Asking, stops: Sequence[str]) -> None:
        self.model = loaded.model
        self.tokenizer = loaded.tokenizer
        self.asking = asking
        self.stops = stops
        self.chats = loaded.notes.get("chat") if asking.chat is None else asking.chat
        self.moves_space = loaded.notes.get("moves_space") and not self.chats
        self.opens = asking.start_token
        if self.opens is None:  # somebody else's model has no notes
            usual = self.tokenizer.start != self.tokenizer.end or bool(asking.condition)
            self.opens = loaded.notes.get("start_token", usual)
        self.seeds = itertools.count(asking.seed)  # so that no two batches draw alike

    def ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            if not self.chats:
                if self.moves_space:  # as in training: the next word's token holds it
                    prompt = prompt.removesuffix(" ")
                ids, start = self.tokenizer.reading_ends.encode(prompt), [self.tokenizer.start]
                return start + ids if (self.opens or not ids) and ids[:1] != start else ids
            prompt = [Turn("user", prompt)]
        if self.asking.system and prompt[0].role != "system":
            prompt = [Turn("system", _typed(self.asking.system)), *prompt]
        return chat.encode(prompt, self.tokenizer, cue=True).ids.tolist()

    def write(self, prompts: Sequence[Prompt], conditions: Conditions) -> Iterator[Iterator[str]]:
        """Each prompt's continuation. The batch is computed only as far as one of them is read."""
        ids = list(map(self.ids, prompts))
        if max(map(len, ids)) > (context := self.model.config.context):
            warn(f"the model sees only the last {context} tokens of the prompt")
        sampling = replace(self.asking, seed=next(self.seeds) % 2**63)
        steps = next_tokens(self.model, self.tokenizer, ids, sampling, conditions)
        for row, copy in enumerate(itertools.tee(steps, len(ids))):
            pieces = stream(map(itemgetter(row), copy), self.tokenizer, self.stops)
            if self.moves_space and str(prompts[row]).endswith(" "):  # it is not shown twice
                pieces = itertools.chain([next(pieces).removeprefix(" ")], pieces)
            yield pieces


def show(pieces: Iterable[str]) -> str:
    """Print a text as it is written."""
    text = ""
    for piece in pieces:
        print(piece, end="", flush=True)
        text += piece
    print(flush=True)
    return text


def continue_all(writer: Writer, texts: Sequence[str], conditions: Conditions) -> None:
    """Each text under each condition, --samples times."""
    conditions = [condition for condition in conditions for _ in range(writer.asking.samples)]
    prompts = [text for text in texts for _ in conditions or range(writer.asking.samples)]
    for row, pieces in enumerate(writer.write(prompts, conditions * len(texts))):
        if row:
            print(SEPARATOR)
        if not writer.chats:  # an answer stands alone
            print(prompts[row], end="", flush=True)
        show(pieces)


def answer_all(writer: Writer, path: Path, conditions: Conditions) -> None:
    given = read_prompts(path, Reading(rename=writer.asking.rename))
    asked: list[Any] = [pair for pair in given for _ in range(writer.asking.samples)]
    size = generation_batch(writer.model)
    field = "answer"
    while any(field in row for row, _ in asked):
        field = f"model_{field}"
    with StatusLine(silent=sys.stdout.isatty()) as status:
        for start in range(0, len(asked), size):
            status.show(f"answered {start:,} of {len(asked):,}")
            rows, prompts = zip(*asked[start : start + size], strict=True)
            answers = writer.write(prompts, conditions * len(rows))
            for row, pieces in zip(rows, answers, strict=True):
                answered = row | {field: "".join(pieces)}
                print(json.dumps(answered, ensure_ascii=False, default=str), flush=True)


def converse(writer: Writer, conditions: Conditions) -> None:
    context = writer.model.config.context
    room = context - min(writer.asking.max_tokens, context // 4)
    turns: list[Turn] = []
    for text in _typed_turns():
        if text.strip() == "/new":
            turns = []
            continue
        turns.append(Turn("user", text))
        while len(turns) > 1 and len(writer.ids(turns)) > room:
            del turns[:2]  # the oldest question and its answer
        [pieces] = writer.write([turns], conditions)
        turns.append(Turn("assistant", show(pieces)))


def _typed_turns() -> Iterator[str]:
    """Each line is a user's turn, unless it ends in a backslash."""
    if is_typed := sys.stdin.isatty():
        say("/new starts over, a \\ at the end of a line continues it, and Ctrl-D ends the chat")
    text = ""
    while True:
        if is_typed:
            print("  " if text else "> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        text += _typed(line).lstrip("\ufeff").rstrip("\r\n")
        if text.endswith("\\"):
            text = text[:-1] + "\n"
        elif text:
            yield text
            text = ""
        if not line:
            return


def _typed(text: str) -> str:
    """Without the stand-ins that Python keeps for bytes that were not UTF-8."""
    return os.fsencode(text).decode(errors="replace")


def read_conditions(path: Path | None, loaded: Checkpoint) -> Conditions:
    width = loaded.model.config.condition_width
    if path is None:
        if width:
            raise UserError(f"this model needs --condition FILE.npy, with vectors of width {width}")
        return []
    array = load_array(path)
    # To a model that has only seen single vectors, a matrix is several conditions.
    several = array.ndim == 3 or (array.ndim == 2 and loaded.notes.get("one_vector"))
    stack = array if several and len(array) else [array]
    conditions = [as_condition(item, f"{path}, condition {n}") for n, item in enumerate(stack, 1)]
    if array.shape[-1] != width:
        raise UserError(
            f"{path} has vectors of width {array.shape[-1]}; the model needs {width or 'none'}"
        )
    return conditions


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run, a checkpoint or a Hub id")
    add(
        "--prompt", action="extend", nargs="+", type=_typed, metavar="TEXT",
        help="the text to continue; several make a batch",
    )  # fmt: skip
    add(
        "--stop",
        action="extend",
        nargs="+",
        default=[],
        help="end before any of these texts; \\n is a line break",
    )
    parser.add_flags(Asking)
    args = parser.parse_args(argv)
    asking = Asking(**given_flags(args, Asking))
    if args.prompt and asking.prompts:
        raise UserError("give --prompt or --prompts, not both")
    converses = asking.chat and not args.prompt

    machine = choose_machine(asking.device, asking.precision)
    loaded = checkpoint.load(args.model, allow_changed_code=asking.allow_changed_code)
    if asking.cuda_graphs and (machine.device.type != "cuda" or loaded.model.config.experts):
        raise UserError("--cuda-graphs needs a CUDA GPU and a model without experts; leave it out")
    loaded.model.shortcuts, loaded.model.cuda_graphs = asking.shortcuts, asking.cuda_graphs
    say(f"using {loaded.folder}")
    conditions = read_conditions(asking.condition, loaded)
    if len(conditions) > 1 and (converses or asking.prompts):
        raise UserError("with --chat or --prompts, --condition should hold a single condition")

    writer = Writer(loaded, asking, [stop.replace("\\n", "\n") for stop in args.stop])
    with machine.evaluating(loaded.model.to(machine.device)):
        if asking.prompts:
            answer_all(writer, asking.prompts, conditions)
        elif converses:
            converse(writer, conditions)
        else:
            continue_all(writer, args.prompt or [""], conditions)


if __name__ == "__main__":
    run_command(main)
