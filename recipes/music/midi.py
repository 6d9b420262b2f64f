"""Music as tokens: scores to REMI+ (von Rütte et al. 2023) and back, through MidiTok.

REMI+ reads like a score. `Bar TimeSig_3/4` opens a bar, `Position_12` moves within it, `Tempo_120`
sets the pace, and a note is `Program_0 Pitch_60 Velocity_95 Duration_1.0.12`. All tracks share one
stream. Each of these is an added token of our tokenizer, so a checkpoint spells out its own music.
"""

from __future__ import annotations

import functools
import json
import re
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from errors import need
from ingest.textfiles import Unusable
from tokenizer import Tokenizer
from training import plots

SLOWEST = 30
FASTEST = 250
TEMPOS = range(SLOWEST, FASTEST + 1, 5)
DRUMS = -1  # REMI+ gives the drum kit this program
NOTES = ["C", "C#", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B"]
METRES = {2: [1, 2, 3, 4], 4: [1, 2, 3, 4, 5, 6, 7], 8: [3, 4, 5, 6, 7, 9, 12]}
# How well each degree of the scale fits a key, as listeners judged (Krumhansl and Kessler 1982).
_MAJOR = [6.35, 2.23, 3.48, 2.33, 4.38, 4.09, 2.52, 5.19, 2.39, 3.66, 2.29, 2.88]
_MINOR = [6.33, 2.68, 3.52, 5.38, 2.60, 3.53, 2.54, 4.75, 3.98, 2.69, 3.34, 3.17]
_PROFILES = [np.roll(profile, tonic) for profile in (_MAJOR, _MINOR) for tonic in range(12)]


class Facts(NamedTuple):
    """What a caption can say of a piece, and what can be checked."""

    tempo: int
    tonic: int  # 0 is C
    minor: bool
    metre: str
    programs: Sequence[int]  # sorted

    @property
    def mode(self) -> str:
        return "minor" if self.minor else "major"

    @property
    def sharps(self) -> int:
        """Of the key signature, or flats below 0. A fifth up has one more, and a minor key has
        those of the major key three semitones up."""
        return (7 * (self.tonic + 3 * self.minor) + 5) % 12 - 5

    def in_key(self, tonic: int, minor: bool) -> Facts:
        return self._replace(tonic=tonic, minor=minor)


@functools.cache
def describe_remi(velocities: int) -> str:
    """MidiTok's own JSON for our choice of tokens. Twelve steps to a beat can spell triplets."""
    miditok = need("miditok", "music")
    config = miditok.TokenizerConfig(
        beat_res={(0, 4): 12, (4, 16): 2}, special_tokens=["PAD"],
        use_velocities=velocities > 0, num_velocities=max(velocities, 1),
        use_programs=True, one_token_stream_for_programs=True,
        use_tempos=True, tempo_range=(SLOWEST, FASTEST), num_tempos=len(TEMPOS),
        use_time_signatures=True, time_signature_range=METRES,
    )  # fmt: skip
    return json.dumps(miditok.REMI(config).to_dict())


class Codec:
    """Scores to tokens and back, and what can be done to music as tokens."""

    def __init__(self, description: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "remi.json")
            path.write_text(description)
            self.remi = need("miditok", "music").REMI(params=path)
        self.tokenizer = Tokenizer.from_merges().with_tokens(map("<{}>".format, self.remi.vocab))
        self.ids = {text[1:-1]: id for text, id in self.tokenizer.added_ids.items()}
        self.names = {id: name for name, id in self.ids.items()}
        every = range(len(self.tokenizer))
        self.kinds = np.array([self.names.get(id, "").split("_")[0] for id in every])
        self.bar = self.ids["Bar_None"]
        self.end = self.tokenizer.end
        self.pitches = np.flatnonzero(self.kinds == "Pitch")
        self.tempos = np.flatnonzero(self.kinds == "Tempo")
        # Which token may follow which. Where the end token may come is the composer's choice.
        self.follows = np.zeros((len(every), len(every)), bool)
        for kind, successors in self.remi.tokens_types_graph.items():
            self.follows[self.kinds == kind] = np.isin(self.kinds, list(successors - {"PAD"}))

    def encode(self, score: Any) -> np.ndarray:
        ids = np.array([self.ids[name] for name in self.remi.encode(score).tokens], np.int64)
        if "Duration" not in self.kinds[ids]:
            raise Unusable("pieces without a note in a piano's range")
        return ids

    def decode(self, ids: Sequence[int] | np.ndarray) -> Any:
        """A score, or None if the tokens spell no note."""
        names = [self.names[id] for id in ids if id in self.names]
        try:
            score = self.remi.decode(need("miditok", "music").TokSequence(tokens=names))
        except (ValueError, IndexError, KeyError, TypeError):  # tokens in an impossible order
            return None
        return score if score.note_num() and score.start() >= 0 else None

    def first_bars(self, ids: np.ndarray, bars: int) -> np.ndarray:
        return ids[(ids == self.bar).cumsum() <= bars]

    def excerpt(self, ids: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The bars from `start` to `stop`, made to stand alone by restating the tempo in force:

        Bar TimeSig [Position_0 [Tempo]] ...  becomes  Bar TimeSig Position_0 Tempo ...
        """
        tempos = ids[: start + 4][np.isin(ids[: start + 4], self.tempos)]
        downbeat = self.ids["Position_0"]
        rest = ids[start + 2 : stop]
        if downbeat in rest[:1]:
            rest = rest[2:] if "Tempo" in self.kinds[rest[1:2]] else rest[1:]
        return np.concatenate([ids[start : start + 2], [downbeat], tempos[-1:], rest])

    def heard_in(self, ids: np.ndarray, piece: Facts) -> Facts:
        """A piece's key, with the tempo, metre and programs of just this part of it."""
        score = self.decode(ids)
        return facts_of(score).in_key(piece.tonic, piece.minor) if score else piece

    def in_its_own_key(self, ids: np.ndarray, piece: Facts) -> Facts:
        """A passage has the key of its piece, unless another fits it better.

        Half of all passages lean to another key. Under their piece's, they would teach a model
        that the key it was given need not be kept.
        """
        pitches = self._pitches(ids)
        fits = _key_fits(np.bincount(pitches % 12, minlength=12))
        if len(pitches) < 16 or fits[12 * piece.minor + piece.tonic] > fits.max() - 0.05:
            return piece
        return piece.in_key(*_best_key(fits))

    def header(self, facts: Facts) -> list[int]:
        """The three notes of the key's chord, and the programs."""
        chord = [f"Pitch_{60 + facts.tonic + step}" for step in (0, 4 - facts.minor, 7)]
        return [self.ids[name] for name in chord + [f"Program_{p}" for p in facts.programs]]

    def registers(self, ids: np.ndarray) -> list[tuple[float, int]]:
        """Each program after its mean pitch, the highest first. The drums have none."""
        owners = ids[np.flatnonzero(np.isin(ids, self.pitches)) - 1]
        pitches = self._pitches(ids)
        programs = {id: int(self.names[id].removeprefix("Program_")) for id in owners}
        return sorted(
            ((pitches[owners == id].mean(), p) for id, p in programs.items()), reverse=True
        )

    def rescore(self, ids: np.ndarray, players: dict[int, int]) -> np.ndarray:
        """With each program's notes given to its player."""
        new = np.arange(len(self.kinds))
        for old, player in players.items():
            new[self.ids[f"Program_{old}"]] = self.ids[f"Program_{player}"]
        return new[ids]

    def transpose(self, ids: np.ndarray, semitones: int) -> np.ndarray | None:
        """None if a note would leave the keyboard. Drums have tokens of their own, and stay."""
        is_pitch = np.isin(ids, self.pitches)
        moved = ids + semitones * is_pitch
        return moved if np.isin(moved[is_pitch], self.pitches).all() else None

    def flatten(self, ids: np.ndarray, tonic: int, steps: Sequence[int]) -> np.ndarray:
        """With the notes that lie `steps` semitones above the tonic one semitone lower."""
        above = (ids - self.ids["Pitch_60"] - tonic) % 12
        return ids - (np.isin(ids, self.pitches[1:]) & np.isin(above, steps))

    def scale_tempo(self, ids: np.ndarray, old: int, new: int) -> np.ndarray:
        """Rounded down, so that a tempo stays on its side of every multiple of five."""
        steps = (np.array(TEMPOS) * new // old - SLOWEST) // TEMPOS.step
        scaled = np.arange(len(self.kinds))
        scaled[self.tempos] = self.tempos.take(steps, mode="clip")
        return scaled[ids]

    def _pitches(self, ids: np.ndarray) -> np.ndarray:
        return ids[np.isin(ids, self.pitches)] - self.ids["Pitch_60"] + 60


open_codec = functools.cache(Codec)


def codec_of(notes: Any) -> Codec:
    """That of a prepared folder, or of a model."""
    return open_codec(json.dumps(notes["remi"]))


def facts_of(score: Any) -> Facts:
    """The tempo and the metre of most of a piece's notes, and the key that they suggest."""
    times = np.sort(np.concatenate([track.notes.numpy()["time"] for track in score.tracks]))

    def prevailing(changes: Any, values: list[Any]) -> Any:
        """`values` are the default, and then one for each change."""
        in_force = np.searchsorted([change.time for change in changes], times, "right")
        return statistics.mode(values[n] for n in in_force)

    tempos = [round(tempo.qpm) for tempo in score.tempos]
    metres = [f"{metre.numerator}/{metre.denominator}" for metre in score.time_signatures]
    return Facts(
        prevailing(score.tempos, [120, *tempos]),
        *_best_key(_key_fits(_pitch_classes(score))),
        prevailing(score.time_signatures, ["4/4", *metres]),
        sorted({DRUMS if track.is_drum else track.program for track in score.tracks}),
    )


def top_line(track: Any) -> np.ndarray:
    """Of the notes that begin together, the highest one's pitch."""
    notes = track.notes.numpy()
    order = np.lexsort((notes["pitch"], notes["time"]))
    return notes["pitch"][order][np.diff(notes["time"][order], append=np.inf) > 0]


def _key_fits(weights: np.ndarray) -> np.ndarray:
    """The correlation of twelve notes' weights with each major key, and then each minor one."""
    return np.corrcoef(weights, _PROFILES)[0, 1:] if weights.std() else np.zeros(24)


def _best_key(fits: np.ndarray) -> tuple[int, bool]:
    best = int(fits.argmax())
    return best % 12, best >= 12


def parse_key(text: str) -> tuple[int, bool] | None:
    if not (match := re.fullmatch(r"([A-G])([#b-]?) (major|minor)", text.strip())):
        return None
    return (NOTES.index(match[1]) + {"#": 1, "": 0}.get(match[2], -1)) % 12, match[3] == "minor"


def written_key(score: Any) -> tuple[int, bool] | None:
    """The key signature, if the notes bear it out: many files say C major whatever they hold."""
    if not len(score.key_signatures):
        return None
    signature = score.key_signatures[0]
    weights = _pitch_classes(score)
    major = 7 * signature.key % 12
    if np.roll(weights, -major)[[0, 2, 4, 5, 7, 9, 11]].sum() < 0.9 * weights.sum():
        return None
    relative = (major + 9) % 12, True  # which few files name, even where it is their key
    is_minor = signature.tonality or _best_key(_key_fits(weights)) == relative
    return relative if is_minor else (major, False)


def sign_key(score: Any, facts: Facts) -> None:
    """Without a signature, notation programs show C major and a crowd of accidentals."""
    score.key_signatures.append(need("symusic", "music").KeySignature(0, facts.sharps, facts.minor))


def _pitch_classes(score: Any) -> np.ndarray:
    """How long each of the twelve notes sounds."""
    notes = [track.notes.numpy() for track in score.tracks if not track.is_drum]
    return sum((np.bincount(n["pitch"] % 12, n["duration"], 12) for n in notes), np.zeros(12))


def draw_piano_roll(score: Any, title: str, path: Path) -> None:
    [axes] = plots.panels(1, width=10, height=3.5)
    beat = score.ticks_per_quarter
    for track in score.tracks:
        notes = track.notes.numpy()
        lengths = 0.9 * notes["duration"] / beat  # a gap parts repeated notes
        axes.barh(notes["pitch"], lengths, left=notes["time"] / beat, snap=False, label=track.name)
    axes.set(xlabel="quarter notes", ylabel="MIDI pitch")
    axes.locator_params(integer=True)
    axes.set_title(title, fontsize=10, wrap=True, parse_math=False)
    axes.legend(handles=axes.containers[:10], loc="upper right", fontsize=8)  # then colours repeat
    plots.save(axes, path)
