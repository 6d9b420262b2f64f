"""SMILES files to a prepared folder, whose rows are molecules conditioned on their embeddings."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bpe import learn_merges
from checkpoint import tokenizer_of
from config import Flags, Reading, flag
from core.console import Skipped, say
from data import permute
from errors import UserError
from ingest import sources
from ingest.folders import make_folder
from ingest.rows import as_condition, load_array
from ingest.store import Writer
from recipes.common import Preparing, Rejects, encoder_name
from recipes.molecules import chemistry
from recipes.molecules.files import read_smiles
from recipes.work import chunks, in_workers, progress
from tokenizer import Tokenizer


@dataclass(frozen=True)
class Files(Flags):
    column: str = flag(
        "", "the column that holds the SMILES (default: the one so named)", group="molecules"
    )
    encoding: str = flag("utf-8", "the files' encoding")
    vectors: str = flag("", "a .npy file of your own embeddings, one to a row")


@dataclass(frozen=True)
class Options(Files, Preparing):
    encoder: str = flag(chemistry.MORGAN, "morgan, or a Hub encoder whose vectors are averaged")
    limit: int = flag(0, "take a fixed random sample of N rows (0: all)")
    fragments: int = flag(128, "how many common runs of SMILES become tokens")
    tokenizer: str = flag("", "take the tokens from this folder or Hub id instead")
    device: str = flag("auto", "where a Hub encoder runs")


class Row(NamedTuple):
    number: int
    name: str
    text: str


def _canonical(row: Row) -> str:
    if smiles := chemistry.canonical(row.text):
        return smiles
    raise sources.Unusable("molecules that are invalid, or over 1,000 characters")


def read_molecules(
    paths: Sequence[Any],
    files: Files,
    embed: chemistry.Embed,
    skipped: Skipped,
    limit: int = 0,
    seed: int = 0,
) -> tuple[list[str], Iterator[np.ndarray]]:
    """The distinct molecules among `limit` rows, and their embeddings as they are asked for."""
    Reading(encoding=files.encoding)  # refuses an unknown one

    def rows() -> Iterator[Row]:
        found = (row for p in paths for row in read_smiles(Path(p), files.encoding, files.column))
        return (Row(n, f"{where} ({text[:60]})", text) for n, (where, text) in enumerate(found))

    n_rows = sum(1 for _ in rows())
    if files.vectors and len(vectors := own_vectors(files)) != n_rows:
        raise UserError(
            f"{files.vectors} has {len(vectors)} vectors, but needs one for each of the "
            f"{n_rows} rows of SMILES, invalid and repeated ones included"
        )
    # Files are often sorted, so their first rows are no fair sample of them.
    wanted = permute(np.arange(n_rows), n_rows, [seed]) < (limit or n_rows)
    chosen = compress(progress(rows(), n_rows, "read"), wanted)
    first_rows: dict[str, int] = {}
    for row, smiles in in_workers(_canonical, chosen, 2000, skipped):
        if first_rows.setdefault(smiles, row.number) != row.number:
            skipped.add("duplicates", row.name)
    skipped.report()
    if not first_rows:
        raise UserError(f"found no valid molecule in {paths[0]}")
    if files.vectors:
        embeddings = (vectors[number] for number in first_rows.values())
    else:
        embeddings = (vector for chunk in chunks(first_rows, 1024) for vector in embed(chunk))
    names = (f"the embedding of row {number + 1}" for number in first_rows.values())
    return list(first_rows), map(as_condition, embeddings, names)


def own_vectors(files: Files) -> np.ndarray:
    return np.atleast_2d(load_array(Path(files.vectors)))


def prepare_molecules(options: Options) -> None:
    if options.vectors and options.encoder != chemistry.MORGAN:
        raise UserError("give --vectors or --encoder, not both")
    encoder = chemistry.USER_VECTORS if options.vectors else encoder_name(options.encoder)
    embed = partial(chemistry.embed, encoder, options.device)

    def write(folder: Path, key: str) -> None:
        molecules, embeddings = read_molecules(
            options.sources, options, embed, Rejects(folder), options.limit
        )
        tokenizer = choose_tokenizer(options, molecules[:: 1 + len(molecules) // 20_000])
        with closing(Writer(folder, tokenizer)) as writer:
            for smiles in progress(molecules, len(molecules), "embedded"):
                writer.add_row(spell(smiles, tokenizer), 1, next(embeddings), smiles)
            writer.completions = len(molecules)
            writer.finish(key=key, notes={"recipe": "molecules", "encoder": encoder})
        say(f"prepared {len(molecules):,} molecules in {options.out}; skipped.tsv lists the rest")

    stamps = [sources.stamp(Path(name)) for name in [*options.sources, options.vectors] if name]
    make_folder(options.out, [stamps], options, write)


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
