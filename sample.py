"""Print a prompt and a model's continuation of it."""

from errors import UserError, command, run_command

# isort: split
import argparse
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

import checkpoint
from data import Dataset
from devices import PRECISIONS, choose_machine
from generate import Sampling, generate, next_tokens
from ingest.documents import as_condition, load_array
from support.console import is_first_rank, say, warn
from support.failures import explain_failures
from support.flags import Parser, given_flags, warn_unused
from support.samples import shuffled
from support.text_stream import TextStream

SEPARATOR = "-" * 40


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run, a checkpoint or a Hub id")
    add("--prompt", action="extend", nargs="+", help="the text to continue; several make a batch")
    add("--samples", type=int, default=1, metavar="N", help="continuations of each prompt")
    add("--stop", action="extend", nargs="+", default=[], help="end before any of these texts")
    add(
        "--condition",
        type=Path,
        metavar="FILE.npy",
        help="a vector, a matrix, or a stack of matrices",
    )
    add(
        "--start-token",
        action=argparse.BooleanOptionalAction,
        help="put the start token before the prompt (default: if the model was trained on rows)",
    )
    add("--device", default="auto", help="cuda, mps or cpu")
    add("--precision", default="fp32", choices=list(PRECISIONS), help="(default: fp32)")
    parser.add_flags(Sampling)
    args = parser.parse_args(argv)
    sampling = Sampling(**given_flags(args, Sampling))
    if sampling.temperature == 0:
        warn_unused(given_flags(args, Sampling), "with --temperature 0", "top_k", "top_p", "seed")
    if args.samples < 1:
        raise UserError("--samples must be at least 1")
    machine = choose_machine(args.device, args.precision)
    loaded = checkpoint.load(args.model)
    model, tokenizer = loaded.model.to(machine.device), loaded.tokenizer

    conditions = _read_conditions(args.condition, loaded)
    texts = [os.fsencode(text).decode(errors="replace") for text in args.prompt or [""]]
    texts = [text for text in texts for _ in range(args.samples * max(1, len(conditions)))]
    conditions = [c for c in conditions for _ in range(args.samples)] * len(args.prompt or [""])
    if args.start_token is None:
        args.start_token = loaded.notes.get(
            "start_token", tokenizer.start != tokenizer.end or bool(conditions)
        )
    prompts = [
        [tokenizer.start] * (args.start_token or not text) + tokenizer.encode(text)
        for text in texts
    ]
    if max(map(len, prompts)) > model.config.context:
        warn(f"the model sees only the last {model.config.context} tokens of the prompt")

    # The first continuation is shown as it is written, and the others when all are done.
    streams = [TextStream(tokenizer, args.stop) for _ in prompts]
    print(texts[0], end="", flush=True)
    with machine.evaluating(model), explain_failures("ask for fewer --samples at a time"):
        for tokens in next_tokens(model, tokenizer, prompts, sampling, conditions):
            pieces = [stream.add(token) for stream, token in zip(streams, tokens, strict=True)]
            print(pieces[0], end="", flush=True)
            texts = [text + piece for text, piece in zip(texts, pieces, strict=True)]
            if all(stream.done for stream in streams):
                break
    print(streams[0].finish())
    for text, stream in zip(texts[1:], streams[1:], strict=True):
        print(SEPARATOR, text + stream.finish(), sep="\n")


def _read_conditions(path: Path | None, loaded: checkpoint.Checkpoint) -> list[np.ndarray]:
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


def show_sample(run: Path, val: Dataset, device: torch.device) -> None:
    """After training: let the best checkpoint continue something that it has not seen."""
    if not is_first_rank():
        return
    loaded, example = checkpoint.load(run), next(shuffled(val))
    tokenizer, first_target = loaded.tokenizer, int(example.is_target.argmax())
    conditions = [] if example.condition is None else [example.condition]
    prompt = example.ids[: first_target if loaded.notes.get("start_token") else 8].tolist()
    room = max(1, min(200, loaded.model.config.context - len(prompt)))
    [written] = generate(loaded.model.to(device), tokenizer, [prompt], Sampling(room), conditions)
    say(f"a sample from {loaded.folder}:")
    print(
        tokenizer.decode(id for id in prompt + written if id not in tokenizer.control), flush=True
    )
    more = "--condition FILE.npy" if conditions else '--prompt "TEXT"'
    say(f"next: {command('sample')} {shlex.quote(str(run))} {more}")


if __name__ == "__main__":
    run_command(main)
