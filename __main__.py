"""The `flatgpt` command of an installed copy: `flatgpt train` is a checkout's `python train.py`."""

import importlib
import sys
from pathlib import Path

COMMANDS = {
    "train": ("train", "train or fine-tune a model"),
    "sample": ("sample", "continue a prompt, or hold a conversation"),
    "prepare": ("ingest.folders", "tokenize a corpus into a folder"),
    "eval-revisions": ("eval_revisions", "score every checkpoint of a run or a Hub repository"),
    "publish": ("publish", "upload a run's checkpoints to the Hub"),
    "sweep": ("sweep", "compare settings over seeds"),
    "bench": ("bench", "measure speed beside transformers"),
    "molecules": ("recipes.molecules.__main__", "an embedding back to its molecule"),
    "music": ("recipes.music.__main__", "a caption to MIDI"),
    "speech": ("recipes.speech.__main__", "speech to text"),
}


def main() -> None:
    if not Path(__file__).with_name("__init__.py").exists():  # a checkout, with its plain imports
        sys.path.insert(0, str(Path(__file__).parent))
    import errors
    from support.flags import Parser

    parser = Parser("GPT-2 from scratch. Each command has a --help of its own.", prog="flatgpt")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, help) in COMMANDS.items():
        choices.add_parser(name, help=help)
    name = parser.parse_args(sys.argv[1:2]).command
    sys.argv[:2] = [f"flatgpt {name}"]
    package = errors.__name__.removesuffix("errors")  # "flatgpt." in a wheel
    errors.run_command(lambda: importlib.import_module(package + COMMANDS[name][0]).main())


if __name__ == "__main__":
    main()
