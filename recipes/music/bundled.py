"""The demo's music, which comes with music21: fiddle tunes, Bach's chorales and string quartets."""

from functools import partial
from pathlib import Path

from core.console import StatusLine
from errors import need
from recipes.common import in_workers

QUARTETS = ["haydn/*/*", "mozart/k1*/*", "mozart/k458/*", "mozart/k80/*", "beethoven/opus18no1/*"]
STRINGS, CHOIR, WINDS = [40, 40, 41, 42], [52] * 4, [73, 68, 71, 70]  # programs, from the top
TICKS = 480  # to a quarter note


def gather(folder: Path) -> list[Path]:
    """The sources for `prepare`. The four-part scores are saved as MIDI in `folder`."""
    corpus = Path(need("music21", "music").__file__).parent / "corpus"
    chorales = sorted(corpus.glob("bach/*.mxl"))
    jobs = [(path, WINDS if n % 2 else CHOIR) for n, path in enumerate(chorales)]
    jobs += [(path, STRINGS) for name in QUARTETS for path in sorted(corpus.glob(f"{name}.mxl"))]
    folder.mkdir(parents=True, exist_ok=True)
    with StatusLine() as status:
        for done, _ in enumerate(in_workers(partial(_save_as_midi, folder), jobs, 8)):
            status.show(f"read {done:,} of {len(jobs):,} scores", done / len(jobs))
    return [corpus / "ryansMammoth", folder]


def _save_as_midi(folder: Path, job: tuple[Path, list[int]]) -> None:
    """music21's own MIDI starts on a pickup as if that were a downbeat, which shifts every bar."""
    (path, programs), symusic = job, need("symusic", "music")
    if (out := folder / f"{path.parent.name}-{path.stem}.mid").exists():
        return
    parts = need("music21", "music").converter.parse(path, forceSource=True).parts
    if len(parts) != len(programs):
        return
    score, pickup = symusic.Score(TICKS), parts[0].getElementsByClass("Measure")[0].paddingLeft
    for metre in parts[0].flatten().getElementsByClass("TimeSignature"):
        time = round(TICKS * (metre.offset + pickup)) if metre.offset else 0
        score.time_signatures.append(
            symusic.TimeSignature(time, metre.numerator, metre.denominator)
        )
    for part, program in zip(parts, programs, strict=True):
        track = symusic.Track(program=program)
        for note in part.flatten().stripTies(inPlace=False).notes:
            time, length = round(TICKS * (note.offset + pickup)), round(TICKS * note.quarterLength)
            track.notes.extend(
                [symusic.Note(time, length, p.midi, 80) for p in note.pitches if length]
            )
        score.tracks.append(track)
    out.write_bytes(score.dumps_midi())
