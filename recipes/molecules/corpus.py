"""The user's files to a prepared folder, whose rows are molecules conditioned on their embeddings.

SMILES are canonicalised, deduplicated and tokenized. Rows that have both ids and embeddings come
by the ten million, which would take RDKit hours, so those are copied as they are spelled.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from bpe import learn_merges
from config import Reading, Settings
from data import permute
from errors import UserError
from formats.splitting import hash_of, held_out
from formats.store import Entry, Writer
from ingest import sources, tables, textfiles
from ingest.corpora import cached
from ingest.folders import make_folder
from ingest.marks import UNMARKED
from ingest.rows import as_condition, load_array
from ingest.sources import Part, Source
from ingest.tokenizers import choose_tokenizer, make_tokenizer
from recipes.common import Preparing, Rejects, Tables, encoder_name
from recipes.molecules import chemistry
from recipes.molecules.files import HIDDEN, Found, Row, read_ids, read_smiles
from recipes.work import chunks, in_workers, progress
from support.console import Skipped, say, size
from support.flags import flag
from tokenizer import Tokenizer

TRAINED = "molecules that the model was trained on"


@dataclass(frozen=True)
class Files(Tables):
    column: str = flag(
        "", "the column that holds the SMILES (default: the one so named)", group="molecules"
    )
    encoding: str = flag("utf-8", "the files' encoding")
    vectors: str = flag("", "a .npy file of your own embeddings, one to a row")

    @property
    def reading(self) -> Reading:
        return Reading(encoding=self.encoding, rename=self.rename)

    def has_embeddings(self, given: Sequence[Source], *others: str) -> bool:
        """Whether the embeddings come from a table, in which they stand beside `others`."""
        paths = (path for source in given for path in source.files if textfiles.is_table(path))
        usable = {HIDDEN, *others}.issubset
        return not self.vectors and any(tables.holds(p, self.reading, usable) for p in paths)

    def has_ids(self, given: Sequence[Source]) -> bool:
        return not self.column and self.has_embeddings(given, "input_ids")

    def rows(self, given: Sequence[Source], tokenizer: Any, skipped: Skipped) -> Found:
        has_ids = self.has_ids(given)
        for source in given:
            for path, split in source.files.items():
                if has_ids:
                    yield from read_ids(path, split, tokenizer, self.reading, skipped)
                else:
                    yield from read_smiles(path, split, self.column, self.reading, skipped)


@dataclass(frozen=True)
class Options(Files, Preparing):
    encoder: str = flag(chemistry.MORGAN, "morgan, or a Hub encoder whose vectors are averaged")
    limit: int = flag(0, "take a fixed random sample of N rows (0: all)")
    fragments: int = flag(128, "how many common runs of SMILES become tokens")
    tokenizer: str = flag("", "a folder or Hub id: the tokens to use, or what input_ids mean")
    device: str = flag("auto", "where a Hub encoder runs")


def _canonical(row: Row) -> str:
    if smiles := chemistry.canonical(row.text):
        return smiles
    raise textfiles.Unusable("molecules that are invalid, or over 1,000 characters")


def _sample(rows: Found, n_rows: int, limit: int, seed: int = 0) -> Found:
    """Files are often sorted, so their first rows are no fair sample of them."""
    return compress(rows, permute(np.arange(n_rows), n_rows, [seed]) < limit) if limit else rows


def read_molecules(
    given: Sequence[Source],
    files: Files,
    embed: chemistry.Embed,
    skipped: Skipped,
    limit: int = 0,
    seed: int = 0,
    tokenizer: Tokenizer | None = None,  # it says what any input_ids mean
    trained: Collection[int] = (),  # the hashes of molecules to leave out
) -> tuple[list[str], Iterator[np.ndarray]]:
    """The distinct molecules among `limit` rows, and their embeddings as they are asked for."""
    rows = partial(files.rows, given, tokenizer)
    n_rows = sum(1 for _ in rows(Skipped()))
    sample = _sample(progress(rows(skipped), n_rows, "read"), n_rows, limit, seed)
    chosen = (Row(row.where, row.text) for row in sample)  # the embeddings might not fit in memory
    first_rows: dict[str, str] = {}
    for row, smiles in in_workers(_canonical, chosen, 250, skipped):
        if trained and any(hash_of(text.encode()) in trained for text in (smiles, row.text)):
            skipped.add(TRAINED, row.name)
        elif first_rows.setdefault(smiles, row.where) != row.where:
            skipped.add("duplicates", row.name)
    if not first_rows and not skipped.counts[TRAINED]:
        skipped.report()
        raise UserError(f"found no valid molecule in {sources.describe(given)}")
    if files.vectors:
        by_row = _vectors_by_row(files, getattr(files, "sources", [s.name for s in given]))
        embeddings = (by_row[where] for where in first_rows.values())
    elif files.has_embeddings(given):
        again = rows(Skipped())
        embeddings = (_embedding_at(where, again) for where in first_rows.values())
    else:
        embeddings = (vector for chunk in chunks(first_rows, 1024) for vector in embed(chunk))
    labels = (f"the embedding of {where}" for where in first_rows.values())
    return list(first_rows), map(as_condition, embeddings, labels)


def _embedding_at(where: str, rows: Found) -> Any:
    embedding = next(row.embedding for row in rows if row.where == where)
    if embedding is None:
        raise UserError(f"{where} has no {HIDDEN}, but other rows have; give one for each")
    return embedding


def _vectors_by_row(files: Files, names: Sequence[str]) -> dict[str, np.ndarray]:
    paths = [Path(sources.parse(name)[0]) for name in names]
    whole = Source("", dict.fromkeys(paths, ""))
    places = [row.where for row in files.rows([whole], None, Skipped())]
    if len(vectors := own_vectors(files)) != len(places):
        raise UserError(
            f"{files.vectors} has {len(vectors)} vectors, but needs one for each of the "
            f"{len(places)} rows of SMILES, invalid, repeated and held-out ones included"
        )
    return dict(zip(places, vectors, strict=True))


def own_vectors(files: Files) -> np.ndarray:
    return np.atleast_2d(load_array(Path(files.vectors)))


def prepare_molecules(options: Options) -> None:
    if options.vectors and options.encoder != chemistry.MORGAN:
        raise UserError("give --vectors or --encoder, not both")
    part = options.survey(options.reading)
    given = [*part.train, *part.val]
    paths = [path for source in [*given, *part.unused] for path in source.paths()]
    paths += [Path(options.vectors)] if options.vectors else []
    states: list[Any] = [list(map(sources.stamp, dict.fromkeys(paths)))]
    if options.has_embeddings(given):
        states.append(HIDDEN)  # so that a folder of these files' fingerprints is not taken for it

    def write(folder: Path, key: str) -> None:
        tokenizer = make_tokenizer(options.tokenizer, [part]) if options.tokenizer else None
        n_rows = _write(options, part, tokenizer, folder, key)
        say(f"prepared {n_rows:,} molecules in {options.out}; any others are in skipped.tsv")

    make_folder(options.out, states, options, write)


def with_prepared(settings: Settings) -> Settings:
    """If --data holds ids with embeddings, settings that name a copy of them in the cache. The run
    stores those, so that every other command finds the split that it was trained with."""
    names = settings.data + settings.val
    if any(map(sources.is_tokenized, names)):
        return settings
    encoder = settings.encoder and encoder_name(settings.encoder)
    options = Options(
        settings.data, Path(), rename=settings.rename, encoding=settings.encoding,
        encoder=encoder or chemistry.MORGAN,
    )  # fmt: skip
    part = options.survey(settings.reading, settings.val)
    if not options.has_ids(part.train):
        return settings
    if settings.weights:
        raise UserError("--weights mixes prepared folders; run `prepare` on each source first")
    tokenizer = (
        choose_tokenizer(settings, [part]) if settings.tokenizer or settings.origin else None
    )
    how = ["molecules", len(part.train), options.encoder, tokenizer and tokenizer.fingerprint]
    write: Any = partial(_write, options, part, tokenizer)
    folder = cached([*part.train, *part.val, *part.unused], options.reading, how, write)
    return replace(settings, data=(str(folder),), val=(), encoder=encoder)


def _write(options: Options, part: Part, tokenizer: Any, folder: Path, key: str = "") -> int:
    """Fill a folder, and return the number of its rows outside val/."""
    train, val, *_ = part
    if not tokenizer and options.has_ids([*train, *val]):
        raise UserError(
            "say what the input_ids mean with --tokenizer (or, to `train`, with --init); "
            "to prepare a column of SMILES instead, name it with --column"
        )
    encoder = encoder_name(options.encoder)
    is_given = options.vectors or options.has_embeddings([*train, *val])
    if is_given and encoder == chemistry.MORGAN:
        encoder = chemistry.USER_VECTORS
    embed = partial(chemistry.embed, encoder, options.device)
    skipped = Rejects(folder)
    held: set[str] = set()  # the held-out files' molecules, as the files and as RDKit spell them
    for source in *val, *part.unused:
        with suppress(UserError):  # test files need not be readable, and `val` is read again
            held.update(row.text for row in options.rows([source], tokenizer, Skipped()))
    rows = (Row("", text) for text in held)
    held |= {smiles for _, smiles in in_workers(_canonical, rows, 250, Skipped())}

    def read(given: Sequence[Source]) -> tuple[Iterable[Row], int]:
        nonlocal tokenizer
        if options.has_ids(given):
            n_rows = _count(options, given, tokenizer)
            rows = _sample(options.rows(given, tokenizer, skipped), n_rows, options.limit)
            return rows, min(n_rows, options.limit or n_rows)
        molecules, embeddings = read_molecules(given, options, embed, skipped, options.limit)
        tokenizer = tokenizer or learn_tokenizer(molecules, held, options.fragments)
        ids = (spell(smiles, tokenizer) for smiles in molecules)
        return map(Row, molecules, molecules, embeddings, ids), len(molecules)

    def store(given: Sequence[Source], folder: Path, held: set[str], **more: Any) -> int:
        rows, n_rows = read(given)
        with closing(Writer(folder, tokenizer)) as writer:
            for number, chunk in enumerate(chunks(progress(rows, n_rows, "stored"), 256)):
                if not number:
                    _check_opening(chunk, n_rows, writer)
                entries = []
                for where, text, embedding, ids in chunk:
                    if text in held:
                        skipped.add(
                            "molecules that are also in the validation or test files", where
                        )
                    else:
                        entries.append(Entry(ids, 1, embedding, where, hash_of(text.encode())))
                writer.add_rows(entries)
                writer.completions += len(entries)
            if not writer.completions:
                skipped.report()
                raise UserError(f"no molecule is left in {sources.describe(given)}")
            writer.finish(notes={"recipe": "molecules", "encoder": encoder}, **more)
        return writer.completions

    n_rows = store(train, folder, held, key=key, has_val=bool(val))
    if val:
        store(val, folder / "val", set())
    skipped.report()
    return n_rows


def _count(files: Files, given: Sequence[Source], tokenizer: Tokenizer) -> int:
    """An Arrow table knows its length. Others, and those that a column splits, must be read."""
    n_rows = 0
    for source in given:
        for path, split in source.files.items():
            if tables.is_arrow(path) and split in ("", UNMARKED):
                with tables.open_arrow(path) as (length, _):
                    n_rows += length
            else:
                n_rows += sum(1 for _ in read_ids(path, split, tokenizer, files.reading, Skipped()))
    return n_rows


def _check_opening(rows: Sequence[Row], n_rows: int, writer: Writer) -> None:
    """The first rows show whether the tokenizer is the right one, and how large all will be."""
    if sum(bool(chemistry.canonical(row.text)) for row in rows) < len(rows) / 2:
        raise UserError(
            f"most of the first rows spell no molecules, such as {rows[0].name}; "
            "give the --tokenizer that made these ids"
        )
    # Beside its ids and its embedding, a row has 32 bytes of index and hash.
    sizes = [len(row.ids) * writer.dtype.itemsize + row.embedding.nbytes + 32 for row in rows]
    total = size(n_rows * sum(sizes) / len(rows))
    say(f"writing {n_rows:,} rows, about {total}, to {writer.folder}")


def spell(smiles: str, tokenizer: Tokenizer) -> np.ndarray:
    return np.array([tokenizer.start, *tokenizer.encode(smiles), tokenizer.end])


def learn_tokenizer(molecules: Sequence[str], held: set[str], n_fragments: int) -> Tokenizer:
    """Bytes, and fragments such as c1ccccc1, which make a molecule a third as long.

    BPE for text never merges a letter with a digit or a bracket. So here the merges are learnt over
    whole SMILES, and their results become added tokens. It sees none that is `held` out, and none
    that the automatic split would take.
    """
    hashes = np.array([hash_of(smiles.encode()) for smiles in molecules], np.uint64)
    is_held = held_out(hashes, np.ones(len(hashes)))
    trained = [smiles for smiles in compress(molecules, ~is_held) if smiles not in held]
    merges = learn_merges(trained[:: 1 + len(trained) // 20_000], n_fragments, pattern=".+")
    return Tokenizer.from_merges().with_tokens((left + right).decode() for left, right in merges)
