"""MIDI files, ABC tunes and music21's corpus, as scores with bars and instruments as written."""

import io
import re
from bisect import bisect_right
from functools import partial
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

from errors import need
from ingest.textfiles import Unusable
from recipes.music.midi import METRES, parse_key
from recipes.work import in_workers, progress
from support.console import Skipped

MAX_BYTES = 2**22
MAX_NOTES = 200_000
MAX_BEATS = 20_000
DRUM_CHANNEL = 9
PEDAL = 64  # the number of the sustain pedal's controller
# What in an ABC tune is no note: fields, comments, chord names and decorations.
_NO_NOTES = re.compile(
    r'^[A-Za-z+]:.*|%.*|"[^"\n]*"|![\w<>().+]+!|\[[A-Za-z]:[^\]]*\]', re.MULTILINE
)
_QUOTED = re.compile(r'(?m)^Q:.*|"([^"\n]*)"')  # in the field of the tempo, a word is no chord
# In `["Coda" A B |`, the bracket opens an ending. A chord's would close before a `|` or `[`.
_NAMED_ENDING = re.compile(r'(?m)^(?![A-Za-z]:)[^%\n]*\["[^"\n]*"[^][|]*[|[]')


def read_score(path: Path, abc: str = "") -> Any:
    """A MIDI file, or one tune of an ABC file."""
    if not abc and path.stat().st_size > MAX_BYTES:
        raise Unusable(f"files of over {MAX_BYTES:,} bytes")
    score = _from_abc(abc) if abc else _from_midi(path.read_bytes())
    if not score.note_num():
        raise Unusable("pieces without notes")
    if score.note_num() > MAX_NOTES or not 0 < score.end() <= MAX_BEATS * score.ticks_per_quarter:
        raise Unusable(f"pieces of over {MAX_NOTES:,} notes or {MAX_BEATS:,} beats")
    return _keep_whole_bars(_open_on_a_full_bar(score))


def _from_midi(content: bytes) -> Any:
    if content[8:16] == b"RMIDdata":  # Windows' wrapping, RIFF
        content = content[20 : 20 + int.from_bytes(content[16:20], "little")]
    return need("symusic", "music").Score.from_midi(_as_played(content), sanitize_data=True)


def _as_played(content: bytes) -> bytes:
    """Programs and the pedal belong to a channel, whichever track sets them. symusic looks for a
    program only in the notes' own track, and ignores the pedal. Rewriting a file is slow, so one
    that needs neither fix is returned as it is."""
    mido = need("mido", "music")
    try:
        file = mido.MidiFile(file=io.BytesIO(content), clip=True)
    except Exception:  # symusic is more forgiving
        return content
    messages = list(chain(*file.tracks))
    programs = [message for message in messages if message.type == "program_change"]
    borrowed = [_borrowed(track, programs) for track in file.tracks]
    if not any(borrowed) and not any(m.is_cc(PEDAL) and m.value >= 64 for m in messages):
        return content
    for track in file.tracks:
        for before, message in pairwise(track):
            message.time += before.time  # from the start, and no longer from the message before
    _sustain(messages)
    copies = [[message.copy() for message in changes] for changes in borrowed]
    for track, changes in zip(file.tracks, copies, strict=True):
        track[:] = sorted(changes + track, key=lambda message: message.time)
        for message, before in pairwise(reversed(track)):
            message.time -= before.time
    saved = io.BytesIO()
    file.type = 1  # several tracks, whatever the header said
    file.save(file=saved)
    return saved.getvalue()


def _borrowed(track: Any, programs: list[Any]) -> list[Any]:
    """The changes of program for the channels that a track plays on without setting one."""
    unset = {message.channel for message in track if message.type == "note_on"}
    unset -= {message.channel for message in track if message.type == "program_change"}
    return [message for message in programs if message.channel in unset]


def _sustain(messages: list[Any]) -> None:
    """Put off a key's release under the pedal, until that is lifted or the key is struck again."""
    held: dict[int, list[Any]] = {}  # for each channel whose pedal is down
    for message in sorted(messages, key=lambda m: (m.time, not _is_release(m))):
        if message.is_cc(PEDAL) and message.value >= 64 and message.channel != DRUM_CHANNEL:
            held.setdefault(message.channel, [])
        elif message.is_cc(PEDAL):
            for release in held.pop(message.channel, []):
                release.time = message.time
        elif _is_release(message) and message.channel in held:
            held[message.channel].append(message)
        elif message.type == "note_on":
            for release in [m for m in held.get(message.channel, []) if m.note == message.note]:
                release.time = message.time
                held[message.channel].remove(release)


def _is_release(message: Any) -> bool:
    return message.type == "note_off" or (message.type == "note_on" and not message.velocity)


def _from_abc(tune: str) -> Any:
    """symusic starts at the first note as if that were a downbeat, so a pickup needs padding. And
    it would play an accompaniment to the chord symbols, so they become annotations, as in "^Em"."""
    if _NAMED_ENDING.search(tune):
        raise Unusable("ABC tunes with a named ending, which would be played as a chord")
    tune = _QUOTED.sub(lambda found: f'"^{found[1]}"' if found[1] else found[0], tune)
    score = need("symusic", "music").Score.from_abc(tune)
    opening = [m for m in score.time_signatures if m.time == score.time_signatures[0].time]
    if opening and 0 < (pickup := _first_bar(tune)) < _bar(score, opening[-1]):
        opening[-1].time -= _bar(score, opening[-1]) - pickup  # the bar begins before its notes
    return score


def _first_bar(tune: str) -> int:
    """Its length in ticks: play the tune up to there, and then one very high note."""
    notes = _NO_NOTES.sub(lambda found: " " * len(found[0]), tune)
    body = re.search(r"(?m)^K:", tune)
    bar = body and re.compile(r"[A-Ga-gzx][^|:]*").search(notes, body.end())
    if not bar or bar.end() == len(tune):
        return 0
    opening = re.sub(r"(?m)^P:.*\n", "", tune[: bar.start()])  # without its order of parts
    opening += tune[bar.start() : bar.end()].replace("-", "")  # or a tie would take in that note
    try:
        score = need("symusic", "music").Score.from_abc(f"{opening}|=c'''|\n")
        highest = max(
            (note for track in score.tracks for note in track.notes), key=lambda n: n.pitch
        )
    except (RuntimeError, ValueError):
        return 0
    step = score.ticks_per_quarter // 48  # the parser starts each note a tick late
    return round(highest.time / step) * step


def _bar(score: Any, metre: Any) -> int:
    return 4 * score.ticks_per_quarter * metre.numerator // metre.denominator


def _spelled(metre: Any) -> tuple[int, int] | None:
    """A metre of the tokens whose bars fill this one's: 1/4 for 2/8, and 4/4 twice for 8/4."""
    for d in metre.denominator, 4, 8:
        for n in reversed(METRES.get(d, [])):
            if metre.numerator * d % (n * metre.denominator) == 0:
                return n, d
    return None


def _keep_whole_bars(score: Any) -> Any:
    """Cut out the bars that no metre of the tokens fills, and those that a change of metre breaks
    off. MidiTok would drop the one metre and put off the other, and either shifts all after."""
    starts = [next(same) for _, same in groupby(score.time_signatures, _spelled)]
    stops = [metre.time for metre in starts[1:]] + [2 * MAX_BEATS * score.ticks_per_quarter]
    metres = []
    old = [0]  # the times at which a kept stretch begins, then a cut one, and so on
    new = [0]  # where those times move to
    for start, stop in zip(starts, stops, strict=True):
        kept = 0
        if spelled := _spelled(start):
            metre = need("symusic", "music").TimeSignature(new[-1], *spelled)
            kept = (stop - start.time) // _bar(score, metre) * _bar(score, metre)
        if kept:
            metres.append(metre)
        old += [start.time + kept, stop]
        new += [new[-1] + kept] * 2
    for track in score.tracks:
        track.notes.filter(lambda note: bisect_right(old, note.time) % 2 == 1)
    if not score.note_num():
        raise Unusable("pieces with a metre that the tokens cannot spell")
    moved = dict(zip(old, new, strict=True))  # symusic would divide by 0 at a time given twice
    score = score.adjust_time([*moved], [*moved.values()])
    score.time_signatures = metres
    return score


def _open_on_a_full_bar(score: Any) -> Any:
    """Drop the metres and tempos that no note begins in, and pad a pickup bar to a whole one."""
    symusic = need("symusic", "music")
    onsets = [note.time for track in score.tracks for note in track.notes]
    first_note = min(onsets)
    last_note = max(onsets)

    def from_the_first_note(events: Any, default: Any) -> list[Any]:
        listed = [default, *(event.copy() for event in events if event.time <= last_note)]
        return listed[sum(event.time <= first_note for event in listed) - 1 :]

    metres = from_the_first_note(score.time_signatures, symusic.TimeSignature(0, 4, 4))
    tempos = from_the_first_note(score.tempos, symusic.Tempo(0, 120))
    bar = partial(_bar, score)
    origin = metres[0].time
    lasts_one_bar = len(metres) > 1 and metres[1].time - origin == bar(metres[0])
    if lasts_one_bar and bar(metres[0]) < bar(metres[1]):  # that is how MIDI spells a pickup
        del metres[0]
        origin = metres[0].time - bar(metres[0])
    metres[0].time = tempos[0].time = origin
    score.time_signatures = metres
    score.tempos = tempos
    return score.shift_time(-origin)


def abc_tunes(path: Path) -> list[str]:
    """Each with the metre and the note length of the file's header, unless it has its own."""
    text = path.read_text("utf-8-sig", "replace")  # only titles differ between encodings
    header, *tunes = re.split(r"(?m)^(?=X:)", text)
    for field in re.findall(r"(?m)^[ML]:.*\n", header):
        own = re.compile(rf"(?ms)^{field[:2]}.*^K:")
        tunes = [t if own.search(t) else t.replace("\n", f"\n{field}", 1) for t in tunes]
    return tunes


def abc_key(tune: str) -> tuple[int, bool] | None:
    """The tonic, and whether the mode has a minor third. MIDI's key signature has lost the mode."""
    if not (key := re.search(r"(?m)^K: *([A-G][#b]?) *([A-Za-z]*)(=?)", tune)):
        return None
    mode = "" if key[3] else key[2].lower()[:3]
    minor = mode in ("m", "min", "aeo", "dor", "phr", "loc")
    return parse_key(f"{key[1]} {'minor' if minor else 'major'}")


# The demo's music, which comes with music21: fiddle tunes, Bach's chorales and string quartets.

QUARTETS = ["haydn/*/*", "mozart/k1*/*", "mozart/k458/*", "mozart/k80/*", "beethoven/opus18no1/*"]
# The programs of four parts, from the top.
STRINGS = [40, 40, 41, 42]
CHOIR = [52] * 4
WINDS = [73, 68, 71, 70]
TICKS = 480  # to a quarter note


def gather_bundled(folder: Path) -> list[Path]:
    """The sources for `prepare`. The four-part scores are saved as MIDI in `folder`."""
    corpus = Path(need("music21", "music").__file__).parent / "corpus"
    chorales = sorted(corpus.glob("bach/*.mxl"))
    quartets = [path for name in QUARTETS for path in corpus.glob(f"{name}.mxl")]
    folder.mkdir(parents=True, exist_ok=True)
    for programs, paths in (CHOIR, chorales[::2]), (WINDS, chorales[1::2]), (STRINGS, quartets):
        save = partial(_save_as_midi, folder, programs)
        list(in_workers(save, progress(paths, len(paths), "converted"), 2, Skipped()))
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
