"""SMILES files to a prepared folder, whose rows are molecules conditioned on their embeddings."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from bpe import learn_merges
from checkpoint import tokenizer_of
from config import Flags, Reading, flag
from core.console import Skipped, StatusLine, say, size
from data import permute
from devices import choose_machine
from errors import UserError
from ingest import sources
from ingest.folders import make_folder
from ingest.rows import as_condition, load_array
from ingest.store import Writer
from recipes.common import Rejects, chunks, encoder_name, in_workers
from recipes.molecules import chemistry
from recipes.molecules.files import read_smiles
from tokenizer import Tokenizer


@dataclass(frozen=True)
class Options(Flags):
    encoder: str = flag(
        chemistry.MORGAN, "morgan, or a Hub encoder whose vectors are averaged", group="options"
    )
    vectors: str = flag("", "a .npy file of your own embeddings, one for each row of the files")
    column: str = flag("", "the column that holds the SMILES (default: the one so named)")
    encoding: str = flag("utf-8", "the files' encoding")
    limit: int = flag(0, "take a fixed random sample of N rows (0: all)")
    fragments: int = flag(128, "how many common runs of SMILES become tokens")
    tokenizer: str = flag("", "take the tokens from this folder or Hub id instead")
    device: str = flag("auto", "where a Hub encoder runs")

    def __post_init__(self) -> None:
        super().__post_init__()
        Reading(encoding=self.encoding)
        if self.vectors and self.encoder != chemistry.MORGAN:
            raise UserError("give --vectors or --encoder, not both")


def read_molecules(
    paths: Sequence[Path], options: Options, skipped: Skipped, seed: int = 0
) -> tuple[dict[str, int], int]:
    """Each distinct molecule with the number of its first row, and how many rows were read."""
    chemistry.rdkit()

    def rows() -> Iterator[tuple[int, tuple[str, str]]]:
        files = (read_smiles(path, options.encoding, options.column) for path in paths)
        return enumerate(chain.from_iterable(files))

    # Files are often sorted, so their first rows are no fair sample of them.
    n_rows = sum(1 for _ in rows())
    wanted = permute(np.arange(n_rows), n_rows, [seed]) < (options.limit or n_rows)
    molecules: dict[str, int] = {}
    with StatusLine() as status:
        chosen = (row for row in rows() if wanted[row[0]])
        for (number, (where, text)), smiles in in_workers(_canonical, chosen, 2000):
            if len(text) > chemistry.MAX_SMILES:
                skipped.add(f"molecules too long (over {chemistry.MAX_SMILES:,} characters)", where)
            elif not isinstance(smiles, str):
                skipped.add("invalid molecules", f"{where} ({text[:60]})")
            elif molecules.setdefault(smiles, number) != number:
                skipped.add("duplicates", where)
            status.show(f"read {len(molecules):,} molecules", number / n_rows)
    skipped.report()
    if not molecules:
        raise UserError(f"found no valid molecule in {' '.join(map(str, paths))}")
    return molecules, n_rows


def _canonical(row: tuple[int, tuple[str, str]]) -> str | None:
    _, (_, text) = row
    return chemistry.canonical(text)


def own_vectors(n_rows: int, options: Options) -> np.ndarray:
    vectors = load_array(Path(options.vectors))
    if vectors.ndim < 2 or len(vectors) != n_rows:
        raise UserError(
            f"{options.vectors} has the shape {vectors.shape}, but needs a vector for each of the "
            f"{n_rows} rows of SMILES, invalid and repeated ones included"
        )
    return vectors


def prepare_molecules(paths: Sequence[Path], out: Path, options: Options) -> None:
    def write(folder: Path, key: str) -> None:
        molecules, n_rows = read_molecules(paths, options, Rejects(folder))
        if options.vectors:
            vectors = own_vectors(n_rows, options)
            encoder, numbers = chemistry.USER_VECTORS, vectors[0].size
        else:
            embed = chemistry.Embedder(options.encoder, choose_machine(options.device).device)
            encoder, numbers = encoder_name(options.encoder), embed.width
        n = len(molecules)
        say(f"keeping {n:,} molecules, whose embeddings will take {size(2 * numbers * n)}")
        tokenizer = choose_tokenizer(options, list(molecules)[:: 1 + len(molecules) // 20_000])
        with closing(Writer(folder, tokenizer)) as writer, StatusLine() as status:
            for chunk in chunks(molecules, 1024):
                conditions = (
                    [vectors[molecules[s]] for s in chunk] if options.vectors else embed(chunk)
                )
                for smiles, condition in zip(chunk, conditions, strict=True):
                    where = f"the embedding of row {molecules[smiles] + 1}"
                    ids = np.array([tokenizer.start, *tokenizer.encode(smiles), tokenizer.end])
                    writer.add_row(ids, 1, as_condition(condition, where), where)
                writer.completions += len(chunk)
                status.show(f"embedded {writer.completions:,}", writer.completions / len(molecules))
            writer.finish(key=key, notes={"recipe": "molecules", "encoder": encoder})

    files = [*paths, Path(options.vectors)] if options.vectors else paths
    make_folder(out, [list(map(sources.stamp, files))], options, write)


def choose_tokenizer(options: Options, sample: Sequence[str]) -> Tokenizer:
    """Bytes, and fragments such as c1ccccc1, which make a molecule a third as long.

    BPE for text never merges a letter with a digit or a bracket. So here the merges are learnt over
    whole SMILES, and their results become added tokens.
    """
    if options.tokenizer:
        return tokenizer_of(options.tokenizer)
    merges = learn_merges(sample, options.fragments, pattern=".+")
    return Tokenizer.from_merges().with_tokens((left + right).decode() for left, right in merges)
