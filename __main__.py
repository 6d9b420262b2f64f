"""The `flatgpt` command of an installed copy: `flatgpt train` is a checkout's `python train.py`."""

import importlib
import sys
from pathlib import Path

COMMANDS = {
    "train": ("train", "train or fine-tune a model"),
    "sample": ("sample", "continue a prompt"),
    "prepare": ("prepare", "tokenize a corpus into a folder"),
    "eval-revisions": ("eval_revisions", "score every checkpoint of a run or a Hub repository"),
    "sweep": ("sweep", "compare settings over seeds"),
    "bench": ("bench", "measure speed beside transformers"),
    "molecules": ("recipes.molecules", "an embedding back to its molecule"),
    "music": ("recipes.music", "a caption to MIDI"),
    "speech": ("recipes.speech", "speech to text"),
}


def main() -> None:
    # Our files import each other by their plain names, which must win over the user's own files.
    sys.path.insert(0, str(Path(__file__).parent))
    from errors import run_command
    from flags import Parser

    parser = Parser("GPT-2 from scratch. Each command has a --help of its own.", prog="flatgpt")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, help) in COMMANDS.items():
        choices.add_parser(name, help=help)
    name = parser.parse_args(sys.argv[1:2]).command
    sys.argv[:2] = [f"flatgpt {name}"]
    run_command(lambda: importlib.import_module(COMMANDS[name][0]).main())


if __name__ == "__main__":
    main()
