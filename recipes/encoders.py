"""A frozen encoder from the Hub, which turns a text into vectors for cross-attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from errors import UserError, need
from hf import hub
from recipes.work import by_length

MAX_TOKENS = 512


def load_pretrained(kind: str, name: str, extra: str, **options: Any) -> Any:
    """An encoder is seldom loaded with its head, so `transformers`' warnings are switched off."""
    need("transformers", extra).logging.set_verbosity_error()
    return hub.load_pretrained(kind, name, extra, **options)


class FrozenEncoder:
    """It is never trained, never in dropout mode and never saved: a checkpoint keeps its name."""

    def __init__(self, name: str, device: torch.device, extra: str, bf16: bool = False) -> None:
        self.tokenizer = load_pretrained("AutoTokenizer", name, extra)
        dtype = torch.bfloat16 if bf16 else torch.float32  # T5 overflows in float16
        model = load_pretrained("AutoModel", name, extra, dtype=dtype)
        # Without its files, `transformers` makes a tokenizer that gives every text the same ids.
        if self.tokenizer("C").input_ids == self.tokenizer("O").input_ids:
            raise UserError(f"the encoder {name} has no tokenizer files")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.width: int = model.config.hidden_size
        # RoBERTa keeps two of its positions for itself.
        positions = getattr(model.config, "max_position_embeddings", MAX_TOKENS + 2) - 2
        self.max_tokens = min(MAX_TOKENS, positions)
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        self.model = encoder.to(device)  # `from_pretrained` has switched dropout off
        self.device = device

    def vectors(self, texts: Sequence[str]) -> list[np.ndarray]:
        """For each text, a vector (n, width) for each of its own tokens, and none for padding."""
        return by_length(self._at_once, texts, 6 if self.device.type == "cpu" else 64)

    @torch.no_grad()
    def _at_once(self, texts: list[str]) -> list[np.ndarray]:
        batch = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
        ).to(self.device)
        with torch.autocast(self.device.type, enabled=False):
            hidden = self.model(batch.input_ids, attention_mask=batch.attention_mask)[0]
        pairs = zip(hidden.float().cpu(), batch.attention_mask.bool().cpu(), strict=True)
        return [vectors[real].numpy() for vectors, real in pairs]
