"""Turn text into tokens once, in a folder to keep, so that training can read any part at once.

This is the command `python data.py`, or `flatgpt prepare`.
"""

from collections.abc import Sequence
from pathlib import Path

from config import Reading
from ingest import dividing
from ingest.folders import prepare
from ingest.store import read_meta
from support.console import Skipped, count
from support.flags import Parser, given_flags
from training.tokenizers import make_tokenizer


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="files, folders, hf:OWNER/NAME or stdlib"
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder to make")
    parser.add_argument("--val", nargs="+", default=[], metavar="SOURCE", help="validation sources")
    parser.add_argument(
        "--tokenizer", default="gpt2", help="gpt2 (default), bytes, bpe:N, a folder or a Hub id"
    )
    parser.add_argument(
        "--add-tokens", nargs="+", default=[], help="texts that each become one token"
    )
    parser.add_flags(Reading)
    args = parser.parse_args(argv)
    reading = Reading(**given_flags(args, Reading))
    whole = dividing.joined(dividing.divide(args.sources, args.val, reading, skipped := Skipped()))
    tokenizer = make_tokenizer(args.tokenizer, [whole]).with_tokens(args.add_tokens)
    prepare(whole, args.out, tokenizer, skipped)
    counts = read_meta(args.out)["counts"]
    tokens = counts["tokens"] + counts["row_tokens"]
    documents = counts["documents"] + counts["rows"] - 2  # each index opens with zeros
    print(f"{args.out}: {count(tokens)} tokens in {documents:,} documents")
