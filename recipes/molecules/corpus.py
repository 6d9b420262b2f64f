"""SMILES files to a prepared folder, whose rows are molecules conditioned on their embeddings."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bpe import learn_merges
from checkpoint import tokenizer_of
from config import Reading
from data import permute
from errors import UserError
from ingest import sources, textfiles
from ingest.folders import make_folder
from ingest.rows import as_condition, load_array
from ingest.sources import Source
from ingest.splitting import held_out
from ingest.store import Writer
from ingest.textfiles import hash_of
from recipes.common import Preparing, Rejects, Tables, encoder_name
from recipes.molecules import chemistry
from recipes.molecules.files import read_smiles
from recipes.work import chunks, in_workers, progress
from support.console import Skipped, say
from support.flags import flag
from tokenizer import Tokenizer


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


@dataclass(frozen=True)
class Options(Files, Preparing):
    encoder: str = flag(chemistry.MORGAN, "morgan, or a Hub encoder whose vectors are averaged")
    limit: int = flag(0, "take a fixed random sample of N rows (0: all)")
    fragments: int = flag(128, "how many common runs of SMILES become tokens")
    tokenizer: str = flag("", "take the tokens from this folder or Hub id instead")
    device: str = flag("auto", "where a Hub encoder runs")


class Row(NamedTuple):
    where: str
    name: str
    text: str


def _canonical(row: Row) -> str:
    if smiles := chemistry.canonical(row.text):
        return smiles
    raise textfiles.Unusable("molecules that are invalid, or over 1,000 characters")


def read_molecules(
    given: Sequence[Source],
    files: Files,
    embed: chemistry.Embed,
    skipped: Skipped,
    limit: int = 0,
    seed: int = 0,
) -> tuple[list[str], Iterator[np.ndarray]]:
    """The distinct molecules among `limit` rows, and their embeddings as they are asked for."""

    def rows(skipped: Skipped) -> Iterator[Row]:
        for source in given:
            for path, split in source.files.items():
                for where, text in read_smiles(path, split, files.column, files.reading, skipped):
                    yield Row(where, f"{where} ({text[:60]})", text)

    n_rows = sum(1 for _ in rows(Skipped()))
    # Files are often sorted, so their first rows are no fair sample of them.
    wanted = permute(np.arange(n_rows), n_rows, [seed]) < (limit or n_rows)
    chosen = compress(progress(rows(skipped), n_rows, "read"), wanted)
    first_rows: dict[str, str] = {}
    for row, smiles in in_workers(_canonical, chosen, 2000, skipped):
        if first_rows.setdefault(smiles, row.where) != row.where:
            skipped.add("duplicates", row.name)
    if not first_rows:
        skipped.report()
        raise UserError(f"found no valid molecule in {sources.describe(given)}")
    if files.vectors:
        by_row = _vectors_by_row(files, getattr(files, "sources", [s.name for s in given]))
        embeddings = (by_row[where] for where in first_rows.values())
    else:
        embeddings = (vector for chunk in chunks(first_rows, 1024) for vector in embed(chunk))
    labels = (f"the embedding of {where}" for where in first_rows.values())
    return list(first_rows), map(as_condition, embeddings, labels)


def _vectors_by_row(files: Files, names: Sequence[str]) -> dict[str, np.ndarray]:
    paths = [Path(sources.parse(name)[0]) for name in names]
    places = [
        at for p in paths for at, _ in read_smiles(p, "", files.column, files.reading, Skipped())
    ]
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
    encoder = chemistry.USER_VECTORS if options.vectors else encoder_name(options.encoder)
    embed = partial(chemistry.embed, encoder, options.device)

    train, val, *_ = options.survey(options.reading)

    def write(folder: Path, key: str) -> None:
        skipped = Rejects(folder)
        molecules, embeddings = read_molecules(train, options, embed, skipped, options.limit)
        hashes = np.array([hash_of(smiles.encode()) for smiles in molecules], np.uint64)
        is_held = held_out(hashes, np.ones(len(hashes))) & (not val)
        trained = list(compress(molecules, ~is_held))
        tokenizer = choose_tokenizer(options, trained[:: 1 + len(trained) // 20_000])

        def store(folder: Path, pairs: Iterable[tuple[str, Any]], n: int, **more: Any) -> None:
            with closing(Writer(folder, tokenizer)) as writer:
                for smiles, embedding in progress(pairs, n, "embedded"):
                    ids = spell(smiles, tokenizer)
                    writer.add_row(ids, 1, embedding, smiles, hash_of(smiles.encode()))
                    writer.completions += 1
                writer.finish(notes={"recipe": "molecules", "encoder": encoder}, **more)

        pairs = zip(molecules, embeddings, strict=True)
        store(folder, pairs, len(molecules), key=key, has_val=bool(val))
        if val:
            others, embeddings = read_molecules(val, options, embed, skipped, options.limit)
            seen = set(molecules)
            pairs = zip(others, embeddings, strict=True)
            store(folder / "val", (pair for pair in pairs if pair[0] not in seen), len(others))
        skipped.report()
        say(f"prepared {len(molecules):,} molecules in {options.out}; skipped.tsv lists the rest")

    paths = [path for source in [*train, *val] for path in source.paths()]
    paths += [Path(options.vectors)] if options.vectors else []
    make_folder(options.out, [list(map(sources.stamp, dict.fromkeys(paths)))], options, write)


def spell(smiles: str, tokenizer: Tokenizer) -> np.ndarray:
    return np.array([tokenizer.start, *tokenizer.encode(smiles), tokenizer.end])


def choose_tokenizer(options: Options, sample: Sequence[str]) -> Tokenizer:
    """Bytes, and fragments such as c1ccccc1, which make a molecule a third as long.

    BPE for text never merges a letter with a digit or a bracket. So here the merges are learnt over
    whole SMILES, and their results become added tokens.
    """
    if options.tokenizer:
        return tokenizer_of(options.tokenizer)
    merges = learn_merges(sample, options.fragments, pattern=".+")
    return Tokenizer.from_merges().with_tokens((left + right).decode() for left, right in merges)
