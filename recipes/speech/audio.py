"""Sound as tokens: describe each moment by a vector, and name the nearest of some typical vectors.

The vectors are mel cepstra (MFCCs), the classic outline of a sound's spectrum, or the hidden states
of a Hub speech encoder. The typical vectors, the codebook, come from k-means on the training split.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from errors import UserError, need, summary

RATE = 16_000
MAX_SECONDS = 120
MFCC = "mfcc"
_WINDOW, _HOP, _FFT, _BANDS, _CEPSTRA = 400, 160, 512, 40, 13  # 25 ms of sound every 10 ms


class Segment(NamedTuple):
    """A part of a recording, in seconds."""

    offset: float = 0.0
    duration: float = math.inf


WHOLE = Segment()


def read_clip(path: Path, segment: Segment = WHOLE) -> np.ndarray:
    """Mono, at 16 kHz. Whatever cannot be used raises ValueError."""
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
            if seconds > MAX_SECONDS:
                raise ValueError(f"is over {MAX_SECONDS} seconds")
            file.seek(start)
            samples = file.read(round(seconds * rate), "float32", always_2d=True).mean(axis=1)
    except soundfile.LibsndfileError as error:
        raise ValueError("cannot be read as audio") from error
    if len(samples) * RATE < _WINDOW * rate or not np.isfinite(samples).all():
        raise ValueError("holds no sound")
    # Resampled by keeping the spectrum as far as it fits. Whole seconds make the transform quick.
    seconds = math.ceil(len(samples) / rate)
    resampled = np.fft.irfft(np.fft.rfft(samples, seconds * rate), seconds * RATE) * RATE / rate
    return resampled[: len(samples) * RATE // rate]


@functools.cache
def _mel_bands() -> np.ndarray:
    """Triangles (bands, frequencies), evenly spaced in pitch as the ear hears it."""
    edges = 700 * np.expm1(np.linspace(0, np.log1p(RATE / 2 / 700), _BANDS + 2))
    hertz = np.fft.rfftfreq(_FFT, 1 / RATE)
    return np.array([np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(_BANDS)])


def cepstra(samples: np.ndarray, every: int) -> np.ndarray:
    """A vector for each `every` frames: the spectrum's outline before, at and after that time."""
    sharpened = np.append(samples[0], samples[1:] - 0.97 * samples[:-1])
    frames = np.lib.stride_tricks.sliding_window_view(sharpened, _WINDOW)[::_HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW), _FFT)) ** 2 @ _mel_bands().T
    # Relative to the loudest moment, and no deeper than 60 dB, so that volume does not matter.
    loudness = np.log(power / (power.max() + 1e-20) + 1e-6)
    cosines = np.cos(np.pi / _BANDS * np.outer(np.arange(_BANDS) + 0.5, np.arange(_CEPSTRA)))
    outline = np.pad(loudness @ cosines, ((2, 2), (0, 0)), mode="edge")
    return np.hstack([outline[:-4], outline[2:-2], outline[4:]])[::every].astype(np.float32)


@dataclass(frozen=True)
class Features:
    encoder: str = MFCC
    layer: int = 6  # of a Hub encoder
    per_second: int = 50

    def of(self, path: Path, segment: Segment = WHOLE) -> np.ndarray:
        samples = read_clip(path, segment)
        if self.encoder == MFCC:
            return cepstra(samples, RATE // _HOP // self.per_second)
        extractor, model = _hub_encoder(self.encoder, self.layer)
        most, parts = getattr(extractor, "n_samples", len(samples)), []  # Whisper drops the rest
        for start in range(0, len(samples), most):
            inputs = extractor(samples[start:][:most], sampling_rate=RATE, return_tensors="pt")
            with torch.no_grad():
                parts += model(**inputs, output_hidden_states=True).hidden_states[self.layer]
        hidden = torch.cat(parts)
        # These encoders give 50 vectors a second; Whisper's also for its padding to 30 seconds.
        return hidden[: math.ceil(50 * len(samples) / RATE) : 50 // self.per_second].numpy()


@functools.cache
def _hub_encoder(name: str, layer: int) -> tuple[Any, Any]:
    transformers = need("transformers", "speech")
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        model = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the speech encoder {name}: {summary(error)}") from error
    if layer > model.config.num_hidden_layers:
        raise UserError(f"--layer {layer} is beyond the {model.config.num_hidden_layers} of {name}")
    return extractor, (model.get_encoder() if model.config.is_encoder_decoder else model).eval()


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
        distinct = np.unique(
            points[np.random.default_rng(0).permutation(len(points))[: 20 * size]], axis=0
        )
        if len(distinct) < size:
            raise UserError(
                f"the training audio has only {len(distinct)} different moments; lower --clusters"
            )
        centres = np.random.default_rng(0).permutation(distinct)[:size]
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
            "features": vars(self.features),
            "scale": self.scale.tolist(),
            "centres": self.centres.tolist(),
        }

    @staticmethod
    def from_json(value: dict[str, Any]) -> Codebook:
        scale, centres = (np.array(value[name], np.float32) for name in ("scale", "centres"))
        return Codebook(Features(**value["features"]), scale, centres)


def _nearest(points: np.ndarray, centres: np.ndarray, n: int = 1) -> np.ndarray:
    """The `n` nearest centres to each point, by |p - c|^2 less the |p|^2 that all share."""
    found = []
    for start in range(0, len(points), 2048):
        distances = (centres**2).sum(axis=1) - 2 * points[start : start + 2048] @ centres.T
        found.append(
            distances.argmin(axis=1)[:, None] if n == 1 else distances.argsort(axis=1)[:, :n]
        )
    return np.concatenate(found)
