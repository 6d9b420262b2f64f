"""A run that starts from another's weights validates only on what that parent never saw.

The parent's files.json lists the files that it and its own ancestors were trained on, and the
hashes of what it held out. A document or a row of those files counts as seen under any name.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from config import Reading
from errors import UserError
from formats.run_files import FILES, read_run
from formats.splitting import held_out
from formats.store import CUT_SHORT, Corpus
from ingest import prepare
from ingest.corpora import cached
from ingest.marks import HELD_OUT
from ingest.sources import Part, Source, is_prepared, parse
from ingest.survey import find
from support.console import Skipped, say
from support.files import absolute, read_versioned


@dataclass
class Parent:
    run: Path
    fingerprint: str  # of its data, if it began before runs recorded what they hold out
    held: dict[str, Any]  # by corpus, as in `Part`
    seen: dict[str, str]  # as `_contents` gives it

    @staticmethod
    def of(run: Path) -> "Parent":
        record = read_versioned(run / FILES) if (run / FILES).exists() else {}
        trained = [Source(*source) for part in record.get("parts", []) for source in part["train"]]
        fingerprint = ""
        with suppress(UserError):  # its run.json may be damaged
            if "held" not in record and (described := read_run(run)):
                fingerprint = described["data"]["fingerprint"]
                for name in [] if record else described["settings"]["data"]:
                    with suppress(UserError):  # it may be gone
                        trained.append(find(name, Reading(), Skipped()))
        seen = record.get("inherited", {}) | _contents(trained)
        return Parent(run, fingerprint, record.get("held", {}), seen)

    def check_unseen(self, val: Sequence[Source]) -> None:
        for name, split in _contents(val).items():
            if name in self.seen and (split in HELD_OUT) == (self.seen[name] in HELD_OUT):
                raise UserError(
                    f"{self.run} was trained on {name}; give other text as --val or, to validate "
                    "on it all the same, --keep-copies"
                )

    def unseen(self, corpus: Corpus, part: Part) -> list[int] | None:
        """For `Corpus.split`: the hashes of what the parent held out, and of a tenth of the rest
        that it never read. None, if it read nothing of the corpus."""
        # A stream from the Hub and a token file cannot be compared, and are known by their names.
        by_name = [s for s in part.train if s.name.startswith("hf:") or not corpus.has_passages]
        is_known = bool(_contents(by_name).keys() & self.seen.keys())
        if not corpus.hashes or not corpus.has_passages:
            return [] if is_known else None
        ends, sizes, passages = corpus.whole_passages()
        numbers = np.asarray(corpus.documents)[:, 0].searchsorted(ends) - 1
        documents = np.asarray(corpus.hashes[0])[numbers]  # the one that each passage is in
        rows = corpus.row_hashes()
        seen = self._hashes(part.reading)
        held = np.array([h for found in self.held.values() for h in found or []], np.uint64)

        chosen: list[int] = []
        has_old = False
        for hashes, wholes, size in (passages, documents, sizes), (rows, rows, np.ones(len(rows))):
            is_old = np.isin(hashes, hashes[np.isin(wholes, seen) | is_known])
            new = hashes[~is_old]
            chosen += new[held_out(new, size[~is_old])].tolist()
            chosen += hashes[np.isin(hashes, held) | np.isin(wholes, held)].tolist()
            has_old |= bool(is_old.any())
        return sorted({*chosen}) if has_old else None

    def _hashes(self, reading: Reading) -> np.ndarray:
        """Of the documents and rows in the parent's files as they are now, so that a file that has
        changed counts as seen."""
        files = {Path(name): split for name, split in self.seen.items() if os.path.exists(name)}
        reading = replace(reading, skip_documents=0)

        def write(folder: Path) -> None:
            say(f"reading the files of {self.run}, so as not to validate on their text")
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "hashes.bin").open("wb") as out:
                for path, split in files.items():
                    if is_prepared(str(path)):
                        out.writelines(file.read_bytes() for file in path.glob("*_hashes.bin"))
                        continue
                    with suppress(UserError, OSError):
                        for item in prepare.read(
                            Source("", {path: split}), reading, Skipped(), set()
                        ):
                            out.write(item.hash.to_bytes(8, "little"))
                out.write(CUT_SHORT.to_bytes(8))

        source = Source(f"what {self.run.absolute()} has seen", files)
        return np.fromfile(cached([source], reading, "hashes", write) / "hashes.bin", "<u8")


def _contents(sources: Sequence[Source]) -> dict[str, str]:
    """Each file with the split of its rows. A source that lists none stands for itself."""
    found = {}
    for name, files in sources:
        base, split = parse(name)
        if not files:
            found[absolute(base if is_prepared(name) else name)] = split
        # A folder of token files lists its validation shards too.
        found |= {os.path.abspath(p): s for p, s in files.items() if split or s not in HELD_OUT}
    return found
