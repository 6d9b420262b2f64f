"""Turn text into tokens once, in a folder to keep, so that training can read any part at once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from config import Flags, Parser, Reading, flag_values, given_flags
from core.console import count, say
from core.files import digest, lock_for, locked
from errors import UserError
from ingest import sources
from ingest.corpora import make_tokenizer
from ingest.prepare import write_corpus
from ingest.store import META, fill_folder, read_meta
from tokenizer import Tokenizer


def make_folder(
    out: Path, states: list[Any], options: Flags, write: Callable[[Path, str], None]
) -> None:
    """Let `write` fill a draft that becomes `out`, unless that was made from files in these
    `states` and with these `options` before. `write` also gets the key that says so."""
    out, key = out.resolve(), digest([*states, flag_values(options)])
    with locked(lock_for(out)):
        if (out / META).exists():
            if (stored := read_meta(out).get("key")) != key:
                from core import migrate

                if stored != migrate.folder_key(states, flag_values(options)):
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
        fill_folder(draft, out, lambda draft: write(draft, key))


def prepare(
    names: Sequence[str], out: Path, tokenizer: Tokenizer, reading: Reading, val: Sequence[str] = ()
) -> None:
    if tokenized := [name for name in [*names, *val] if sources.is_tokenized(name)]:
        raise UserError(f"{tokenized[0]} is tokenized already; train on it as it is")
    states = [[sources.identity(name, reading) for name in part] for part in (names, val)]
    val = val or [split for name in names if (split := sources.held_out(name, reading))]

    def write(draft: Path, key: str) -> None:
        if not (draft / META).exists():
            write_corpus(names, draft, tokenizer, reading, key=key)
        if val:
            write_corpus(val, draft / "val", tokenizer, replace(reading, skip_documents=0))

    make_folder(out, [*states, tokenizer.fingerprint], reading, write)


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
    tokenizer = make_tokenizer(args.tokenizer, args.sources, reading).with_tokens(args.add_tokens)
    prepare(args.sources, args.out, tokenizer, reading, args.val)
    counts = read_meta(args.out)["counts"]
    tokens = counts["tokens"] + counts["row_tokens"]
    documents = counts["documents"] + counts["rows"] - 2  # each index opens with zeros
    print(f"{args.out}: {count(tokens)} tokens in {documents:,} documents")
