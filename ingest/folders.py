"""Turn text into tokens once, in a folder to keep, so that training can read any part at once.

This is the command `python data.py`, or `flatgpt prepare`. It never writes over other data.
"""

import glob
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from config import Reading
from errors import UserError
from formats.store import FORMAT, META, discard, fill_folder, read_meta, report_skipped
from ingest import dividing, sources
from ingest.corpora import reading_unused
from ingest.prepare import write_corpus
from ingest.sources import Part
from ingest.tokenizers import make_tokenizer
from support.console import Skipped, count, say
from support.files import digest, lock_for, locked
from support.flags import Flags, Parser, flag_values, given_flags
from tokenizer import Tokenizer


def make_folder(
    out: Path, states: list[Any], options: Flags, write: Callable[[Path, str], None]
) -> None:
    """Let `write` fill a draft that becomes `out`, unless that was made from files in these
    `states` and with these `options` before. `write` also gets the key that says so."""
    out, key = out.resolve(), digest([FORMAT, *states, flag_values(options)])
    with locked(lock_for(out)):
        if (out / META).exists():
            if read_meta(out).get("key") != key:
                raise UserError(f"{out} holds other data; delete it, or choose another --out")
            say(f"{out} is prepared from these sources already; delete it to prepare it again")
            return
        draft = out.with_name(f".{out.name}-{key}.partial")
        if out.is_dir() and not draft.exists():  # perhaps a disk of its own, so work inside it
            draft = out / draft.name
        inside = out.iterdir() if out.is_dir() else []
        theirs = [p for p in inside if not p.name.startswith((".", "lost+found"))]
        if out.is_file() or theirs:
            raise UserError(f"--out {out} must be a new or an empty folder")
        # A process that is killed outright leaves its draft, perhaps under another key.
        drafts = f".{glob.escape(out.name)}-{'[0-9a-f]' * len(key)}.partial"
        for stale in {*out.parent.glob(drafts), *out.glob(drafts)} - {draft}:
            discard(stale)
        fill_folder(draft, out, lambda draft: write(draft, key))


def prepare(part: Part, out: Path, tokenizer: Tokenizer, skipped: Skipped) -> None:
    """`skipped` is what the survey has skipped, which the folder will remember."""
    train, val, reading = part[:3]
    if tokenized := [s.name for s in [*train, *val] if sources.is_tokenized(s.name)]:
        raise UserError(f"{tokenized[0]} is tokenized already; train on it as it is")

    def write(draft: Path, key: str) -> None:
        if not (draft / META).exists():
            write_corpus(train, draft, tokenizer, reading, skipped, key=key, has_val=bool(val))
        if val:
            write_corpus(val, draft / "val", tokenizer, reading.for_validation(), Skipped())
        if unused := [source for source in part.unused if not sources.is_tokenized(source.name)]:
            with reading_unused(unused, reading) as whole:  # so that a run can cut their copies
                write_corpus(unused, draft / "test", tokenizer, whole, Skipped())

    states = [[source.identity() for source in side] for side in (train, [*val, *part.unused])]
    make_folder(out, [*states, tokenizer.fingerprint], reading, write)
    report_skipped(out)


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
