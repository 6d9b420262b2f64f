"""Turn text into tokens once, so that training can read any part of them at once.

`train.py` does this by itself, into the cache folder, whose entries are named by what they depend
on: a changed file or tokenizer is another entry. `data.py --out` makes a folder to keep.
"""

import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bpe import learn_merges
from checkpoint import tokenizer_of
from config import Reading, flag_values
from errors import UserError
from hf.gpt2_vocabulary import gpt2_tokenizer
from hf.vocabulary import load_tokenizer, save_tokenizer
from ingest import fineweb, readers, sources, token_files
from ingest.documents import Completion, Conversation, Ids, Text
from ingest.folders import make_folder, make_once
from ingest.store import META, Corpus, read_meta
from ingest.tokenize_corpus import write_corpus
from support.cache_folder import cache_folder, drop_outdated
from support.console import Skipped, count, say, warn
from support.files import FORMAT, digest
from support.flags import Parser, given_flags, warn_unused
from tokenizer import Tokenizer

BPE_SAMPLE = 20_000_000  # characters that a tokenizer learns from


def is_prepared(source: str) -> bool:
    return (Path(sources.parse(source)[0]) / META).is_file()


def is_tokenized(source: str) -> bool:
    return is_prepared(source) or fineweb.is_named(source) or bool(token_files.find(source))


def warn_unused_reading(names: Sequence[str], reading: Reading) -> None:
    default = Reading()
    given = [
        n for n, value in flag_values(reading, Reading).items() if value != getattr(default, n)
    ]
    raw = [name for name in names if not is_tokenized(name)]
    if not raw:
        of_text = "encoding", "include", "text_field", "separator"
        warn_unused(given, "when no source has text to read", *of_text)
        return
    if all(name.startswith("hf:") for name in raw):
        warn_unused(given, "for a Hub data set", "encoding", "separator")
    if not any(Path(sources.parse(name)[0]).is_dir() for name in raw):
        warn_unused(given, "when no source is a folder", "include")


def make_tokenizer(name: str, names: Sequence[str], reading: Reading) -> Tokenizer:
    """The tokenizer that `--tokenizer` names; `bpe:N` is learnt from the sources `names`."""
    if name == "gpt2":
        return gpt2_tokenizer()
    if name == "bytes":
        return Tokenizer.from_merges()
    if not name.startswith("bpe:"):
        if "/" not in name and not Path(name).exists():
            raise UserError(f"--tokenizer {name} is not gpt2, bytes, bpe:N, a folder or a Hub id")
        return tokenizer_of(name)
    n_merges = merges_wanted(name)
    if tokenized := [source for source in names if is_tokenized(source)]:
        raise UserError(f"{tokenized[0]} is tokenized already; leave out --tokenizer {name}")

    def learn(folder: Path) -> None:
        say(f"learning the tokenizer {name} from {_describe(names)}")
        tokenizer = Tokenizer.from_merges(learn_merges(_sample(names, reading), n_merges))
        if 0 < len(tokenizer.merges) < n_merges:
            warn(f"the text has only enough pairs for {len(tokenizer)} tokens")
        folder.mkdir(exist_ok=True)
        save_tokenizer(tokenizer, folder)

    folder = _entry("tokenizer", names, reading, name)
    make_once(folder, learn)
    return load_tokenizer(folder)


def merges_wanted(name: str) -> int:
    size = name.removeprefix("bpe:")
    if not size.isdecimal() or int(size) < 257:
        raise UserError(f"--tokenizer {name}: the size must be 257 (the bytes and an end) or more")
    return int(size) - 257


def open_sources(
    names: Sequence[str], tokenizer: Tokenizer, reading: Reading, apart: bool = False
) -> list[Corpus]:
    """The corpora of some sources. Unless wanted `apart`, all that needs preparing becomes one."""
    if apart:
        return [open_sources([name], tokenizer, reading)[0] for name in names]
    corpora = [_open_tokenized(name, tokenizer, reading) for name in names if is_tokenized(name)]
    if raw := [name for name in names if not is_tokenized(name)]:
        folder = _entry("corpus", raw, reading, tokenizer.fingerprint)

        def write(draft: Path) -> None:
            say(f"preparing {_describe(raw)} in {folder}")
            write_corpus(raw, draft, tokenizer, reading)

        if not make_once(folder, write):
            say(f"{_describe(raw)} is prepared in {folder}")
        corpora.append(Corpus.open(folder, tokenizer, _describe(raw)))
    return corpora


def _open_tokenized(source: str, tokenizer: Tokenizer, reading: Reading) -> Corpus:
    if reading.skip_documents:
        raise UserError(f"--skip-documents cannot apply to {source}, which is tokenized already")
    name, split = sources.parse(source)
    if is_prepared(source):
        corpus = Corpus.open(Path(name), tokenizer)
        if split:
            part = sources.choose_split(
                name, dict(zip(("train", "val"), corpus.split(), strict=True)), split
            )
            corpus = replace(part, val=None, fingerprint=digest([part.fingerprint, split]))
    elif fineweb.is_named(source):
        corpus = fineweb.open_fineweb(split, tokenizer, reading)
    else:
        # Under rules 1, the fingerprint is of the whole files even where little is read.
        limit = reading.max_tokens if reading.rules > 1 else 0
        corpus = token_files.open_token_files(source, tokenizer, limit)
    return corpus.capped(reading.max_tokens)


def _entry(kind: str, names: Sequence[str], reading: Reading, tokenizer: str) -> Path:
    """The cache's folder for these sources as they are now. Those for their past states go."""
    state = [sources.identity(name, reading) for name in names]
    how = digest([tokenizer, reading.rules, reading.from_field]) if reading.rules > 1 else tokenizer
    entry = cache_folder() / f"{kind}-{_key(state, reading, how)}"
    library = sysconfig.get_path("stdlib") if "stdlib" in names else ""
    drop_outdated(entry, [*map(sources.absolute, names), library, reading.include], state)
    return entry


def _key(state: list[Any], reading: Reading, tokenizer: str) -> str:
    return digest([FORMAT, state, reading.key(), tokenizer])


def _describe(names: Sequence[str]) -> str:
    return " ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more"


def _sample(names: Sequence[str], reading: Reading) -> Iterator[str]:
    """The opening of each source, in pieces that end between words."""
    for name in names:
        room = min(BPE_SAMPLE // len(names), 4 * reading.max_tokens or BPE_SAMPLE)
        for piece in _pieces(name, reading):
            yield piece
            room -= len(piece)
            if room <= 0:
                break


def _pieces(name: str, reading: Reading) -> Iterator[str]:
    cutter = Tokenizer.from_merges()
    for document in readers.read(name, reading, Skipped(), set()):
        if isinstance(document, Text):
            yield from cutter.pieces(document.blocks)
        elif isinstance(document, Completion):
            yield from cutter.pieces([document.prompt])
            yield from cutter.pieces([document.completion])
        elif isinstance(document, Conversation):
            yield from cutter.pieces(
                f"{t.role.capitalize()}:\n{t.content}\n" for t in document.turns
            )
        elif isinstance(document, Ids):
            raise UserError(
                f"{document.where} holds input_ids; give the --tokenizer that made them"
            )


def prepare(
    names: Sequence[str], out: Path, tokenizer: Tokenizer, reading: Reading, val: Sequence[str] = ()
) -> None:
    if tokenized := [name for name in [*names, *val] if is_tokenized(name)]:
        raise UserError(f"{tokenized[0]} is tokenized already; train on it as it is")
    states = [[sources.identity(name, reading) for name in part] for part in (names, val)]
    key = digest([_key(state, reading, tokenizer.fingerprint) for state in states])
    val = val or [split for name in names if (split := sources.held_out(name, reading))]

    def write(draft: Path) -> None:
        if not (draft / META).exists():
            write_corpus(names, draft, tokenizer, reading, key=key)
        if val:
            write_corpus(val, draft / "val", tokenizer, replace(reading, skip_documents=0))

    make_folder(out, key, write)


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
    reading = Reading(**given_flags(args, Reading), from_field="text_field" in args)
    warn_unused_reading(args.sources + args.val, reading)
    tokenizer = make_tokenizer(args.tokenizer, args.sources, reading).with_tokens(args.add_tokens)
    prepare(args.sources, args.out, tokenizer, reading, args.val)
    counts = read_meta(args.out)["counts"]
    tokens = counts["tokens"] + counts["row_tokens"]
    documents = counts["documents"] + counts["rows"] - 2  # each index opens with zeros
    print(f"{args.out}: {count(tokens)} tokens in {documents:,} documents")
