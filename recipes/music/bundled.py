"""The demo's music, which comes with music21: fiddle tunes, Bach's chorales and string quartets."""

from functools import partial
from pathlib import Path

from errors import need
from recipes.work import in_workers, progress
from support.console import Skipped

QUARTETS = ["haydn/*/*", "mozart/k1*/*", "mozart/k458/*", "mozart/k80/*", "beethoven/opus18no1/*"]
# The programs of four parts, from the top.
STRINGS = [40, 40, 41, 42]
CHOIR = [52] * 4
WINDS = [73, 68, 71, 70]
TICKS = 480  # to a quarter note


def gather(folder: Path) -> list[Path]:
    """The sources for `prepare`. The four-part scores are saved as MIDI in `folder`."""
    corpus = Path(need("music21", "music").__file__).parent / "corpus"
    chorales = sorted(corpus.glob("bach/*.mxl"))
    quartets = [path for name in QUARTETS for path in corpus.glob(f"{name}.mxl")]
    folder.mkdir(parents=True, exist_ok=True)
    for programs, paths in (CHOIR, chorales[::2]), (WINDS, chorales[1::2]), (STRINGS, quartets):
        save = partial(_save_as_midi, folder, programs)
        list(in_workers(save, progress(paths, len(paths), "converted"), 8, Skipped()))
    return [corpus / "ryansMammoth", folder]


def _save_as_midi(folder: Path, programs: list[int], path: Path) -> None:
    """music21's own MIDI starts on a pickup as if that were a downbeat, which shifts every bar."""
    symusic = need("symusic", "music")
    if (out := folder / f"{path.parent.name}-{path.stem}.mid").exists():
        return
    parts = need("music21", "music").converter.parse(path, forceSource=True).parts
    if len(parts) != len(programs):
        return
    score = symusic.Score(TICKS)
    pickup = parts[0].getElementsByClass("Measure")[0].paddingLeft
    for metre in parts[0].flatten().getElementsByClass("TimeSignature"):
        time = round(TICKS * (metre.offset + pickup)) if metre.offset else 0
        score.time_signatures.append(
            symusic.TimeSignature(time, metre.numerator, metre.denominator)
        )
    for part, program in zip(parts, programs, strict=True):
        track = symusic.Track(program=program)
        for note in part.flatten().stripTies(inPlace=False).notes:
            time = round(TICKS * (note.offset + pickup))
            if length := round(TICKS * note.quarterLength):
                track.notes.extend([symusic.Note(time, length, p.midi, 80) for p in note.pitches])
        score.tracks.append(track)
    out.write_bytes(score.dumps_midi())
