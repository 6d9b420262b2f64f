"""From recordings to vectors, by MFCCs on all cores or by a frozen Hub encoder on the device.

An encoder that was tuned for recognition has a CTC head (Graves et al. 2006), which gives each
moment a letter or a blank. Only the moments at which a letter begins are kept (Gaido et al. 2021).
That is a third as many, and it shows where the words part.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from devices import Machine
from errors import UserError
from recipes.encoders import load_pretrained
from recipes.speech.audio import MFCC, RATE, Features, cepstra, read_parts
from recipes.speech.manifests import Utterance
from recipes.work import in_workers, progress
from support.console import Skipped

BLANK = "∅"
# Vectors (n, width), and their `letters` and `logits` as an Utterance has them.
Heard = tuple[np.ndarray, str, list[np.ndarray]]


def choose_features(encoder: str, layer: int | None, per_second: int) -> Features:
    if encoder == MFCC:
        return Features(per_second=per_second)
    config = load_pretrained("AutoConfig", encoder, "speech")
    ctc = any(name.endswith("ForCTC") for name in config.architectures or [])
    if layer is None:
        layer = config.num_hidden_layers if ctc else Features().layer
    if layer > config.num_hidden_layers:
        raise UserError(f"--layer {layer} is beyond the {config.num_hidden_layers} of {encoder}")
    return Features(encoder, layer, per_second, ctc)


def listen(
    utterances: Sequence[Utterance],
    features: Features,
    machine: Machine,
    skipped: Skipped,
    max_seconds: float = math.inf,
) -> Iterator[tuple[Utterance, np.ndarray]]:
    """Each recording that can be read, in the given order: with its letters, and its vectors."""
    by_hub = features.encoder != MFCC
    read = partial(_read, features, max_seconds)
    listed = progress(utterances, len(utterances), "listened to")
    for utterance, parts in in_workers(read, listed, 2 if by_hub else 32, skipped):
        heard = map(_encoder(features, machine).hear, parts) if by_hub else parts
        vectors, letters, logits = zip(*heard, strict=True)
        whole = utterance._replace(letters="".join(letters), logits=sum(logits, []))
        yield whole, np.concatenate(vectors)


def _read(features: Features, max_seconds: float, utterance: Utterance) -> list[Any]:
    """A recording's parts: as samples for an encoder, or already as MFCCs."""
    parts = read_parts(utterance, max_seconds)
    if features.encoder != MFCC:
        return list(parts)
    return [_with_pauses(cepstra(samples, features.per_second), samples) for samples in parts]


def _with_pauses(vectors: np.ndarray, samples: np.ndarray) -> Heard:
    """Without a CTC head, a pause is 30 dB below the loudest moment, or as faint as hiss."""
    width = len(samples) // len(vectors)
    power = samples[: width * len(vectors)].reshape(-1, width).var(axis=1)
    return vectors, "".join(np.where(power > max(power.max() / 1000, 1e-7), ".", " ")), []


@functools.cache
def alphabet(encoder: str) -> str:
    """The letter of each of a CTC head's logits."""
    config = load_pretrained("AutoConfig", encoder, "speech")
    tokenizer = load_pretrained("AutoTokenizer", encoder, "speech")
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    tokens[config.pad_token_id] = BLANK
    space = tokenizer.word_delimiter_token
    return "".join(" " if token == space else (token or "?").lower()[0] for token in tokens)


class _Reached(Exception):
    """Carries the chosen layer's output past the later layers, which then never run."""


def _stop(_: object, inputs: tuple[Tensor, ...]) -> None:
    raise _Reached(inputs[0])


class Encoder:
    def __init__(self, features: Features, machine: Machine) -> None:
        self.features = features
        self.machine = machine
        name = features.encoder
        self.extractor = load_pretrained("AutoFeatureExtractor", name, "speech")
        kind = "AutoModelForCTC" if features.ctc else "AutoModel"
        model = load_pretrained(kind, name, "speech", dtype=torch.float32)
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.model.to(machine.device)
        layers = getattr(getattr(model.base_model, "encoder", None), "layers", [])
        if not features.ctc and features.layer < len(layers):  # a head needs every layer
            layers[features.layer].register_forward_pre_hook(_stop)

    def hear(self, samples: np.ndarray) -> Heard:
        """One clip at a time, since padding would change what wav2vec 2.0 makes of a short one."""
        inputs = self.extractor(
            samples, sampling_rate=RATE, return_attention_mask=True, return_tensors="pt"
        )
        try:
            with torch.no_grad(), self.machine.autocast():
                output = self.model(**inputs.to(self.machine.device), output_hidden_states=True)
            hidden = output.hidden_states[self.features.layer]
        except _Reached as reached:
            [hidden] = reached.args
        vectors = hidden[0].float().cpu().numpy()
        if self.features.ctc:
            return self._at_letters(vectors, output.logits[0].float().cpu().numpy())
        n_frames = math.ceil(50 * len(samples) / RATE)  # Whisper pads every clip to 30 seconds
        return _with_pauses(vectors[: n_frames : 50 // self.features.per_second], samples)

    def _at_letters(self, vectors: np.ndarray, logits: np.ndarray) -> Heard:
        if len(logits) != len(vectors):
            raise UserError(
                f"the CTC head of {self.features.encoder} has another frame rate than its "
                "hidden states, so they cannot be paired; choose another --encoder"
            )
        ids = logits.argmax(axis=1)
        letters = np.array(list(alphabet(self.features.encoder)))[ids]
        [begins] = np.nonzero((letters != BLANK) & (np.diff(ids, prepend=-1) != 0))
        moments = np.split(logits, begins[1:]) if len(begins) else []
        return vectors[begins], "".join(letters[begins]), moments


_encoder = functools.cache(Encoder)
