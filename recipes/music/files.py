"""MIDI files and ABC tunes as scores whose bars and instruments are those that were written."""

import io
import re
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from errors import need
from ingest.textfiles import Unusable
from recipes.music.midi import METRES, parse_key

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


def read_score(path: Path, abc: str = "") -> Any:
    """A MIDI file, or one tune of an ABC file."""
    if not abc and path.stat().st_size > MAX_BYTES:
        raise Unusable(f"files of over {MAX_BYTES:,} bytes")
    score = _from_abc(abc) if abc else _from_midi(path.read_bytes())
    if not score.note_num():
        raise Unusable("pieces without notes")
    if score.note_num() > MAX_NOTES or not 0 < score.end() <= MAX_BEATS * score.ticks_per_quarter:
        raise Unusable(f"pieces of over {MAX_NOTES:,} notes or {MAX_BEATS:,} beats")
    score = _open_on_a_full_bar(score)
    _check_bars(score)
    return score


def _from_midi(content: bytes) -> Any:
    if content[8:16] == b"RMIDdata":  # Windows' wrapping, RIFF
        content = content[20 : 20 + int.from_bytes(content[16:20], "little")]
    return need("symusic", "music").Score.from_midi(_as_played(content))


def _as_played(content: bytes) -> bytes:
    """Programs and the pedal belong to a channel, whichever track sets them. symusic looks for a
    program only in the notes' own track, and ignores the pedal."""
    mido = need("mido", "music")
    try:
        file = mido.MidiFile(file=io.BytesIO(content), clip=True)
    except Exception:  # symusic is more forgiving
        return content
    for track in file.tracks:
        for before, message in pairwise(track):
            message.time += before.time  # from the start, and no longer from the message before
    messages = list(chain(*file.tracks))
    _sustain(messages)
    programs = [message for message in messages if message.type == "program_change"]
    for track in file.tracks:
        unset = {message.channel for message in track if message.type == "note_on"}
        unset -= {message.channel for message in track if message.type == "program_change"}
        borrowed = [message for message in programs if message.channel in unset]
        track[:] = mido.merge_tracks([[message] for message in borrowed + track])
    saved = io.BytesIO()
    file.type = 1  # several tracks, whatever the header said
    file.save(file=saved)
    return saved.getvalue()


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
    tune = _QUOTED.sub(lambda found: f'"^{found[1]}"' if found[1] else found[0], tune)
    score = need("symusic", "music").Score.from_abc(tune)
    if not len(score.time_signatures):
        return score
    opening = [m for m in score.time_signatures if m.time == score.time_signatures[0].time]
    bar = 4 * opening[-1].numerator / opening[-1].denominator
    if 0 < (pickup := _first_bar(tune)) < bar:
        shift = round((bar - pickup) * score.ticks_per_quarter)
        score = score.shift_time(shift)
        for metre in list(score.time_signatures)[: len(opening)]:  # they stay at the bar's start
            metre.time -= shift
    return score


def _first_bar(tune: str) -> float:
    """Its length in quarter notes: play the tune up to there, and then one very high note."""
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
    return round(48 * highest.time / score.ticks_per_quarter) / 48


def _bar(score: Any, metre: Any) -> int:
    return 4 * score.ticks_per_quarter * metre.numerator // metre.denominator


def _check_bars(score: Any) -> None:
    """MidiTok would drop an odd metre, and put off a change in mid-bar. Either shifts all after."""
    last = score.time_signatures[0]
    for metre in score.time_signatures:
        if metre.numerator not in METRES.get(metre.denominator, []):
            raise Unusable("pieces with a metre that the tokens cannot spell")
        if (metre.numerator, metre.denominator) != (last.numerator, last.denominator):
            if (metre.time - last.time) % _bar(score, last):
                raise Unusable("pieces whose metre changes inside a bar")
            last = metre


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
