"""A frozen encoder from the Hub, which turns a text into vectors for cross-attention."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from errors import UserError, need, summary
from hf import hub
from recipes.common import by_length

MAX_TOKENS = 512


def load_pretrained(kind: str, name: str, extra: str, **options: Any) -> Any:
    """One of `transformers`' Auto classes, from a folder or the Hub. It brings no code."""
    transformers = need("transformers", extra)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    repo, revision = (name, "main") if Path(name).exists() else hub.parse(name)
    options |= {"revision": revision, "trust_remote_code": False}
    try:
        return getattr(transformers, kind).from_pretrained(repo, **options)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the encoder {name}: {summary(error)}") from error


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
        self.model, self.device = encoder.to(device).eval().requires_grad_(False), device

    def vectors(self, texts: Sequence[str]) -> list[np.ndarray]:
        """For each text, a vector (n, width) for each of its own tokens, and none for padding."""
        return by_length(self._at_once, texts, 6 if self.device.type == "cpu" else 64)

    @torch.no_grad()
    def _at_once(self, texts: list[str]) -> list[np.ndarray]:
        batch = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
        )
        ids, mask = batch.input_ids, batch.attention_mask
        with torch.autocast(self.device.type, enabled=False):
            hidden = self.model(ids.to(self.device), attention_mask=mask.to(self.device))[0]
        pairs = zip(hidden.float().cpu(), mask.bool(), strict=True)
        return [vectors[real].numpy() for vectors, real in pairs]
