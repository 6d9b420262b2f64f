"""From recordings to vectors, by MFCCs on all cores or by a frozen Hub encoder on the device.

An encoder that was tuned for recognition has a CTC head (Graves et al. 2006), which gives each
moment a letter or a blank. Only the moments at which a letter begins are kept (Gaido et al. 2021).
That is a third as many, and it shows where the words part.
"""

import functools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from core.console import Skipped, StatusLine, duration
from devices import Machine, cores
from errors import UserError, need
from recipes.common import by_length, chunks, in_workers
from recipes.encoders import load_pretrained
from recipes.speech.audio import MFCC, RATE, Codebook, Features, cepstra, read_parts
from recipes.speech.manifests import Utterance

LAYER = 6  # the default; with a CTC head, it is the last


class Heard(NamedTuple):
    vectors: np.ndarray  # (n, width)
    letters: str  # one for each: a space for a pause, else the CTC head's letter, or a dot


def choose_features(encoder: str, layer: int | None, per_second: int) -> Features:
    if encoder == MFCC:
        return Features(per_second=per_second)
    config = load_pretrained("AutoConfig", encoder, "speech")
    ctc = any(name.endswith("ForCTC") for name in config.architectures or [])
    if layer is None:
        layer = config.num_hidden_layers if ctc else LAYER
    if layer > config.num_hidden_layers:
        raise UserError(f"--layer {layer} is beyond the {config.num_hidden_layers} of {encoder}")
    return Features(encoder, layer, per_second, ctc)


def listen(
    utterances: Sequence[Utterance],
    features: Features,
    machine: Machine,
    skipped: Skipped,
    max_seconds: float = math.inf,
) -> Iterator[tuple[Utterance, Heard]]:
    """Each recording that can be read, in the given order."""
    need("soundfile", "speech")
    by_hub, began, done = features.encoder != MFCC, time.monotonic(), 0
    read = partial(_read, features, max_seconds)
    results = in_workers(read, utterances, 0 if by_hub else 256)
    together = 64 if machine.device.type == "cuda" else 1  # for the encoder to sort by length
    with StatusLine() as status:
        for group in chunks(results, together if by_hub else 256 * cores()):
            readable = [parts for _, parts in group if not isinstance(parts, ValueError)]
            flat = [part for parts in readable for part in parts]
            heard = iter(_encoder(features, machine).hear(flat) if by_hub else flat)
            for utterance, parts in group:
                if isinstance(parts, ValueError):
                    skipped.add(f"recordings (each {parts})", utterance.name)
                else:
                    vectors, letters = zip(*(next(heard) for _ in parts), strict=True)
                    yield utterance, Heard(np.concatenate(vectors), "".join(letters))
            done += len(group)
            left = duration((time.monotonic() - began) * (len(utterances) / done - 1))
            text = f"listened to {done:,} of {len(utterances):,} recordings  {left} left"
            status.show(text, done / len(utterances))


def tokenized(utterance: Utterance, heard: Heard, codebook: Codebook) -> Utterance:
    return replace(utterance, audio=codebook.tokens(heard.vectors), letters=heard.letters)


def _read(features: Features, max_seconds: float, utterance: Utterance) -> list[Any]:
    """A recording's parts: as samples for an encoder, or already as MFCCs."""
    if utterance.path is None:
        raise UserError(f"{utterance.name} has audio_tokens, but recordings are needed")
    parts = read_parts(utterance.path, utterance.segment, max_seconds)
    if features.encoder != MFCC:
        return list(parts)
    return [_with_pauses(cepstra(samples, features.per_second), samples) for samples in parts]


def _with_pauses(vectors: np.ndarray, samples: np.ndarray) -> Heard:
    """Without a CTC head, a pause is 30 dB below the loudest moment, or as faint as hiss."""
    width = len(samples) // len(vectors)
    power = samples[: width * len(vectors)].reshape(-1, width).var(axis=1)
    return Heard(vectors, "".join(np.where(power > max(power.max() / 1000, 1e-7), ".", " ")))


class _Reached(Exception):
    """Carries the chosen layer's output past the later layers, which then never run."""


class Encoder:
    def __init__(self, features: Features, machine: Machine) -> None:
        name, self.features, self.machine = features.encoder, features, machine
        self.extractor = load_pretrained("AutoFeatureExtractor", name, "speech")
        kind = "AutoModelForCTC" if features.ctc else "AutoModel"
        model = load_pretrained(kind, name, "speech", dtype=torch.float32)
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.model.to(machine.device).eval()
        layers = getattr(getattr(model.base_model, "encoder", None), "layers", [])
        if features.ctc:  # whose head needs every layer
            tokenizer = load_pretrained("AutoTokenizer", name, "speech")
            tokens = tokenizer.convert_ids_to_tokens(range(model.config.vocab_size))
            self.alphabet = np.array([(token or "?")[0].lower() for token in tokens])
            self.alphabet[self.alphabet == tokenizer.word_delimiter_token] = " "
        elif features.layer < len(layers):
            layers[features.layer].register_forward_pre_hook(self._stop)

    def hear(self, clips: Sequence[np.ndarray]) -> list[Heard]:
        """A CPU is no faster for batches, and would compute their padding."""
        return by_length(self.hear_at_once, clips, 16 if self.machine.device.type == "cuda" else 1)

    def hear_at_once(self, clips: Sequence[np.ndarray]) -> list[Heard]:
        padding = "max_length" if hasattr(self.extractor, "n_samples") else "longest"  # Whisper's
        inputs = self.extractor(
            clips, sampling_rate=RATE, padding=padding, return_attention_mask=True
        ).convert_to_tensors("pt")
        frames = [math.ceil(50 * len(clip) / RATE) for clip in clips]  # the rest is padding
        convolutions = getattr(self.model.base_model, "feature_extractor", None)
        if convolutions:
            # wav2vec 2.0's normalise over time, where padding would count. So each clip goes alone.
            def one_by_one(waves: Tensor) -> Tensor:
                each = [wave[None, : len(clip)] for wave, clip in zip(waves, clips, strict=True)]
                found = [type(convolutions).forward(convolutions, wave)[0].T for wave in each]
                frames[:] = map(len, found)
                return pad_sequence(found, batch_first=True).mT

            convolutions.forward = one_by_one
        try:
            with torch.no_grad(), self.machine.autocast():
                output = self.model(**inputs.to(self.machine.device), output_hidden_states=True)
            hidden = output.hidden_states[self.features.layer]
        except _Reached as reached:
            [hidden] = reached.args
        vectors = [own[:n] for own, n in zip(hidden.float().cpu().numpy(), frames, strict=True)]
        if self.features.ctc:
            return list(map(self._at_letters, vectors, output.logits.argmax(dim=2).cpu().numpy()))
        every = 50 // self.features.per_second
        return [_with_pauses(own[::every], clip) for own, clip in zip(vectors, clips, strict=True)]

    def _at_letters(self, vectors: np.ndarray, ids: np.ndarray) -> Heard:
        ids, blank = ids[: len(vectors)], self.model.config.pad_token_id
        begins = (ids != blank) & (ids != np.append(blank, ids[:-1]))
        return Heard(vectors[begins], "".join(self.alphabet[ids[begins]]))

    @staticmethod
    def _stop(_: object, inputs: tuple[Tensor, ...]) -> None:
        raise _Reached(inputs[0])


_encoder = functools.cache(Encoder)
