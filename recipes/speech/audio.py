"""Sound as tokens: describe each moment by a vector, and name the nearest of some typical vectors.

The vectors are mel cepstra (MFCCs), the classic outline of a sound's spectrum, or the hidden states
of an encoder (listening.py). The typical vectors, the codebook, come from k-means.
"""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from errors import UserError, need
from ingest.textfiles import Unusable
from recipes.speech.manifests import Utterance

RATE = 16_000
PART_SECONDS = 30  # the most that an encoder hears at once
MFCC = "mfcc"
_WINDOW = 400  # samples: 25 ms of sound,
_HOP = 160  # every 10 ms
_FFT = 512
_BANDS = 40
_CEPSTRA = 13


class _Overstated(io.FileIO):
    """An MP3 file that claims 20 times its size, which is the ratio of the highest bit rate to the
    lowest. Without a length header, libsndfile estimates the length from the size and the first
    frame's bit rate, and never reads past that estimate."""

    def seek(self, offset: int, whence: int = 0) -> int:
        place = super().seek(offset, whence)
        return super().seek(20 * place) if (offset, whence) == (0, io.SEEK_END) else place


def read_parts(utterance: Utterance, max_seconds: float = math.inf) -> Iterator[np.ndarray]:
    """Mono, at 16 kHz, cut at quiet moments if it is long."""
    if not utterance.path:
        raise UserError(f"{utterance.name} has audio_tokens, but recordings are needed")
    if not utterance.path.is_file():
        raise Unusable("missing recordings")
    soundfile = need("soundfile", "speech")
    info = soundfile.info(utterance.path)
    opener = _Overstated if info.format == "MP3" else io.FileIO
    with opener(utterance.path) as raw, soundfile.SoundFile(raw) as file:
        rate = file.samplerate
        start = round(utterance.offset * rate)
        seconds = (file.frames - start) / rate
        if file.frames != info.frames:  # the length is an estimate, so decode to find the true one
            file.seek(min(start, file.frames))
            seconds = 0
            while seconds < utterance.duration and (n := len(file.read(rate))):
                seconds += n / rate
        if start and (seconds <= 0 or seconds + 0.5 < utterance.duration < math.inf):
            raise Unusable("recordings that end before their segment does")
        if utterance.duration < seconds - 0.05:  # else it is that of the whole, rounded
            seconds = utterance.duration
        if seconds > max_seconds:
            raise Unusable(f"recordings of over {max_seconds} seconds")
        stop = start + round(seconds * rate)
        most = PART_SECONDS * rate
        while True:
            file.seek(start)
            samples = file.read(min(stop - start, most), "float32", always_2d=True).mean(axis=1)
            if len(samples) * RATE < _WINDOW * rate or not np.isfinite(samples).all():
                raise Unusable("recordings that hold no sound")
            if stop - start <= most:
                break
            cut = _quietest(samples, rate)
            yield _resampled(samples[:cut], rate)
            start += cut
        yield _resampled(samples, rate)


def _quietest(samples: np.ndarray, rate: int) -> int:
    """The middle of the quietest fifth of a second in the second half, short of the very end."""
    width = rate // 5
    energy = np.cumsum(samples**2, dtype=float)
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


class Features(NamedTuple):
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
        if (n := len(np.unique(vectors, axis=0))) < size:
            raise UserError(f"the training audio has only {n} different moments; lower --clusters")
        kmeans = need("sklearn.cluster", "speech").KMeans(size, max_iter=15, random_state=0)
        return Codebook(features, scale, kmeans.fit(vectors / scale).cluster_centers_)

    def tokens(self, vectors: np.ndarray) -> np.ndarray:
        distances = _distances(vectors / self.scale, self.centres)
        return np.concatenate([rows.argmin(axis=1) for rows in distances])

    @functools.cached_property
    def neighbours(self) -> np.ndarray:
        """For each token, itself and the seven that sound most like it."""
        return np.concatenate(
            [rows.argsort()[:, :8] for rows in _distances(self.centres, self.centres)]
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "features": self.features._asdict(),
            "scale": self.scale.tolist(),
            "centres": self.centres.tolist(),
        }

    @staticmethod
    def from_json(value: dict[str, Any]) -> Codebook:
        scale, centres = (np.array(value[name], np.float32) for name in ("scale", "centres"))
        return Codebook(Features(**value["features"]), scale, centres)


def _distances(points: np.ndarray, centres: np.ndarray) -> Iterator[np.ndarray]:
    """|p - c|^2 less the |p|^2 that all centres share, for some of the points at a time."""
    for some in np.array_split(points, 1 + len(points) // 2048):
        yield (centres**2).sum(axis=1) - 2 * some @ centres.T
