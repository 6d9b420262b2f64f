"""Sound as tokens: describe each moment by a vector, and name the nearest of some typical vectors.

The vectors are mel cepstra (MFCCs), the classic outline of a sound's spectrum, or the hidden states
of an encoder (listening.py). The typical vectors, the codebook, come from k-means.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from errors import UserError, need

RATE = 16_000
PART_SECONDS = 30  # the most that an encoder hears at once
MFCC = "mfcc"
_WINDOW, _HOP, _FFT, _BANDS, _CEPSTRA = 400, 160, 512, 40, 13  # 25 ms of sound every 10 ms


class Segment(NamedTuple):
    """A part of a recording, in seconds."""

    offset: float = 0.0
    duration: float = math.inf


WHOLE = Segment()


def read_parts(
    path: Path, segment: Segment = WHOLE, max_seconds: float = math.inf
) -> Iterator[np.ndarray]:
    """Mono, at 16 kHz, cut at quiet moments if it is long. What is of no use raises ValueError."""
    soundfile = need("soundfile", "speech")
    if not path.is_file():
        raise ValueError("is missing")
    try:
        with soundfile.SoundFile(path) as file:
            rate, start = file.samplerate, round(segment.offset * file.samplerate)
            rest = (file.frames - start) / rate
            if start and (rest <= 0 or rest + 0.5 < segment.duration < math.inf):
                raise ValueError("ends before its segment does")
            seconds = segment.duration if segment.duration < rest - 0.05 else rest  # it is rounded
            if seconds > max_seconds:
                raise ValueError(f"is over {max_seconds} seconds")
            stop, most = start + round(seconds * rate), PART_SECONDS * rate
            while True:
                file.seek(start)
                samples = file.read(min(stop - start, most), "float32", always_2d=True).mean(axis=1)
                if len(samples) * RATE < _WINDOW * rate or not np.isfinite(samples).all():
                    raise ValueError("holds no sound")
                if stop - start <= most:
                    break
                cut = _quietest(samples, rate)
                yield _resampled(samples[:cut], rate)
                start += cut
            yield _resampled(samples, rate)
    except soundfile.LibsndfileError as error:
        raise ValueError("cannot be read as audio") from error


def _quietest(samples: np.ndarray, rate: int) -> int:
    """The middle of the quietest fifth of a second in the second half, short of the very end."""
    width, energy = rate // 5, np.cumsum(samples**2, dtype=float)
    starts = np.arange(len(samples) // 2, len(samples) - 2 * width, width // 10)
    return starts[np.argmin(energy[starts + width] - energy[starts])] + width // 2


def _resampled(samples: np.ndarray, rate: int) -> np.ndarray:
    """By keeping the spectrum as far as it fits. Whole seconds make the transform quick."""
    if rate == RATE:
        return samples
    seconds = math.ceil(len(samples) / rate)
    resampled = np.fft.irfft(np.fft.rfft(samples, seconds * rate), seconds * RATE) * RATE / rate
    return resampled[: len(samples) * RATE // rate]


@functools.cache
def _mel_bands() -> np.ndarray:
    """Triangles (bands, frequencies), evenly spaced in pitch as the ear hears it."""
    edges = 700 * np.expm1(np.linspace(0, np.log1p(RATE / 2 / 700), _BANDS + 2))
    hertz = np.fft.rfftfreq(_FFT, 1 / RATE)
    return np.array([np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(_BANDS)])


def cepstra(samples: np.ndarray, per_second: int) -> np.ndarray:
    """A vector for each moment: the spectrum's outline before, at and after it."""
    sharpened = np.append(samples[0], samples[1:] - 0.97 * samples[:-1])
    frames = np.lib.stride_tricks.sliding_window_view(sharpened, _WINDOW)[::_HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW), _FFT)) ** 2 @ _mel_bands().T
    # Relative to the loudest moment, and no deeper than 60 dB, so that volume does not matter.
    loudness = np.log(power / (power.max() + 1e-20) + 1e-6)
    cosines = np.cos(np.pi / _BANDS * np.outer(np.arange(_BANDS) + 0.5, np.arange(_CEPSTRA)))
    outline = np.pad(loudness @ cosines, ((2, 2), (0, 0)), mode="edge")
    every = RATE // _HOP // per_second
    return np.hstack([outline[:-4], outline[2:-2], outline[4:]])[::every].astype(np.float32)


@dataclass(frozen=True)
class Features:
    encoder: str = MFCC
    layer: int = 6  # of a Hub encoder
    per_second: int = 50
    ctc: bool = False  # only the moments at which the encoder's CTC head begins a letter


@dataclass(frozen=True)
class Codebook:
    features: Features
    scale: np.ndarray  # (width,) what each feature is divided by
    centres: np.ndarray  # (tokens, width)

    @staticmethod
    def fit(features: Features, vectors: np.ndarray, size: int) -> Codebook:
        """k-means: move each centre to the mean of the vectors nearest to it, again and again."""
        # Half-way to equal spreads: the broad outline should count for more than the fine detail.
        scale = np.sqrt(vectors.std(axis=0) + 1e-6)
        points = vectors / scale
        centres = _spread_out(points, size)
        for _ in range(15):
            nearest = _nearest(points, centres)[:, 0]
            counts = np.bincount(nearest, minlength=size)[:, None]
            sums = np.stack([np.bincount(nearest, column, size) for column in points.T], axis=1)
            centres = np.where(counts > 0, sums / counts.clip(min=1), centres).astype(np.float32)
        return Codebook(features, scale, centres)

    def tokens(self, vectors: np.ndarray) -> np.ndarray:
        return _nearest(vectors / self.scale, self.centres)[:, 0]

    @functools.cached_property
    def neighbours(self) -> np.ndarray:
        """For each token, itself and the seven that sound most like it."""
        return _nearest(self.centres, self.centres, min(8, len(self.centres)))

    def to_json(self) -> dict[str, Any]:
        return {
            "features": {n: v for n, v in vars(self.features).items() if v is not False},
            "scale": self.scale.tolist(),
            "centres": self.centres.tolist(),
        }

    @staticmethod
    def from_json(value: dict[str, Any]) -> Codebook:
        scale, centres = (np.array(value[name], np.float32) for name in ("scale", "centres"))
        return Codebook(Features(**value["features"]), scale, centres)


def _spread_out(points: np.ndarray, n: int) -> np.ndarray:
    """k-means++: each centre is likelier to start far from the others, so a rare sound gets one."""
    random, centres = np.random.default_rng(0), []
    points = random.permutation(points)[: 40 * n]
    nearest = np.full(len(points), 1e30)  # each point's squared distance from a centre
    for number in range(n):
        if not nearest.any():
            raise UserError(
                f"the training audio has only {number} different moments; lower --clusters"
            )
        centres.append(random.choice(points, p=nearest / nearest.sum()))
        away = points - centres[-1]
        nearest = np.minimum(nearest, np.einsum("ij,ij->i", away, away))
    return np.array(centres)


def _nearest(points: np.ndarray, centres: np.ndarray, n: int = 1) -> np.ndarray:
    """The `n` nearest centres to each point, by |p - c|^2 less the |p|^2 that all share."""
    found = [np.empty((0, n), np.int64)]
    for start in range(0, len(points), 2048):
        distances = (centres**2).sum(axis=1) - 2 * points[start : start + 2048] @ centres.T
        found.append(
            distances.argmin(axis=1)[:, None] if n == 1 else distances.argsort(axis=1)[:, :n]
        )
    return np.concatenate(found)
