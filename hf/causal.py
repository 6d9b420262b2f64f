"""Any causal language model of `transformers`, with just what scoring asks of our own: ids for a
text, bytes for a target, and logits a chunk at a time."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data import Dataset, Example, Listed
from errors import UserError
from hf.hub import load_pretrained
from model import GPTConfig
from support.files import digest
from tokenizer import Tokenizer

# Some tokenizers add a space, normalise letters or know none, so a token does not tell how much
# text it stood for. While text is prepared, an id carries that number of bytes in its high bits.
BYTE = 2**20
# In fp32, attention may store all its scores: 60 GB for one window of 32,768 tokens.
USUAL_WINDOW = 2048


def _ids(theirs: Any, *roles: str) -> list[int]:
    return [id for role in roles if (id := getattr(theirs, f"{role}_token_id")) is not None]


class TheirTokenizer(Tokenizer):
    def __init__(self, theirs: Any) -> None:
        if not (plain := theirs.encode("a", add_special_tokens=False)):
            raise UserError("its tokenizer is missing; give --tokenizer")
        # BERT's has [CLS] and [SEP] instead. Failing those too, a line break ends a document.
        ends = _ids(theirs, "bos", "eos") or _ids(theirs, "cls", "sep") or _ids(theirs, "pad")
        ends = ends or theirs.encode("\n", add_special_tokens=False)
        if not ends:
            raise UserError("its tokenizer has no token that could end a document")
        super().__init__((), (), ends[0], ends[-1], frozenset(ends))
        self.theirs = theirs
        self.adds_start = theirs.encode("a")[0] == self.start != plain[0]
        vars(self)["reading_ends"] = self  # theirs always finds its special tokens in a text

    def __len__(self) -> int:
        return 2**32 - 1

    def pieces(self, blocks: Iterable[str]) -> Iterator[str]:
        yield "".join(blocks)  # we cannot know where a cut would change no id

    def encode_piece(self, piece: str) -> np.ndarray:
        found = self.theirs(
            piece,
            add_special_tokens=False,
            return_offsets_mapping=self.theirs.is_fast,
            verbose=False,
        )
        ids, raw = np.array(found["input_ids"], np.int64), np.frombuffer(piece.encode(), np.uint8)
        ends = np.linspace(0, len(raw), len(ids) + 1).astype(int)  # without offsets, spread evenly
        if "offset_mapping" in found:
            starts = np.append(np.flatnonzero(raw >> 6 != 2), len(raw))  # of UTF-8's characters
            ends[1:-1] = starts[[end for _, end in found["offset_mapping"][:-1]]]
        return ids + BYTE * np.diff(np.maximum.accumulate(ends)).clip(max=4094)

    def encode_after(self, before: str, text: str) -> np.ndarray:
        """On its own, the text might be given a space that it does not have."""
        head, whole = self.encode_piece(before), self.encode_piece(before + text)
        if np.array_equal(head, whole[: len(head)]):
            return whole[len(head) :]
        return self.encode_piece(text)

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        return np.zeros(BYTE, int)  # `unpack` counts them

    @cached_property
    def fingerprint(self) -> str:
        rules = self.theirs.backend_tokenizer.to_str() if self.theirs.is_fast else ""
        return digest([rules or self.theirs.get_vocab(), self.start, self.end])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TheirTokenizer) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def unpack(self, dataset: Dataset, opens: bool) -> tuple[Dataset, int]:
        """The examples in the model's own ids, and the bytes of all their targets. With `opens`,
        each begins with the start token, which is then no target."""
        examples = dataset.examples(np.arange(len(dataset)))
        targets = [example.ids[example.is_target] for example in examples]
        n_bytes = sum(int((ids // BYTE).sum()) for ids in targets)
        if not n_bytes:  # the data was ids already
            texts = (self.theirs.decode(ids, skip_special_tokens=True) for ids in targets)
            n_bytes = sum(len(text.encode()) for text in texts)
        examples = [Example(example.ids % BYTE, example.is_target) for example in examples]
        return Listed(list(map(self._opened, examples)) if opens else examples), n_bytes

    def _opened(self, example: Example) -> Example:
        ids, is_target = example.ids, example.is_target
        if ids[0] != self.start:
            ids, is_target = np.append(self.start, ids), np.append(False, is_target)
        return Example(ids, is_target & ((ids != self.start) | (ids == self.end)))


class TheirModel(nn.Module):
    """Their `forward` makes all logits at once. So its output layer is given other input: one
    position, while the vectors are collected; later a chunk of those. Whatever the model does to
    its logits afterwards, such as a soft cap, is still done."""

    compiled = activation_checkpointing = False
    chunked_loss = True

    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self.theirs, self.output_layer = theirs, theirs.get_output_embeddings()
        sizes = theirs.config.get_text_config()
        contexts = "max_position_embeddings", "n_positions", "block_size", "max_seq_len"
        width = getattr(sizes, "hidden_size", 768)
        self.config = GPTConfig(
            vocab_size=sizes.vocab_size,
            context=next(filter(None, (getattr(sizes, name, 0) for name in contexts)), 2048),
            n_layer=getattr(sizes, "num_hidden_layers", 12), n_embd=width, n_inner=4 * width,
        )  # fmt: skip
        sizes.use_cache = False

    def _run(self, ids: Tensor, hook: Any) -> Tensor:
        with (self.output_layer or nn.Identity()).register_forward_pre_hook(hook):
            output = self.theirs(ids)
        return output if isinstance(output, Tensor) else output[0]

    def transform(self, ids: Tensor, condition: None) -> Tensor:
        vectors = []

        def collect(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            vectors.append(inputs[0])
            return inputs[0][:, -1:]

        logits = self._run(ids, collect)
        self.has_vectors = bool(vectors)  # remote code may do without such a layer
        self.is_plain = self.has_vectors and self.output_layer(vectors[0][:, -1:]).equal(logits)
        x = vectors[0] if vectors else logits
        if x.shape[:2] != ids.shape:
            raise UserError("its forward does not give logits for every position")
        return x

    def exact_logits(self, x: Tensor) -> Tensor:
        if not self.has_vectors:
            return x.float()
        with torch.autocast(x.device.type, enabled=False):
            if self.is_plain:  # a shortcut, where nothing was seen to follow that layer
                return self.output_layer(x.float())
            any_id = torch.zeros(1, 1, dtype=torch.long, device=x.device)
            return self._run(any_id, lambda layer, inputs: x[None].float())[0]


def load(name: str, tokenizer: str, cache: Path | None, trust: bool) -> tuple[Any, Tokenizer]:
    load_part = partial(load_pretrained, extra="score", trust=trust, cache_dir=cache)
    model, report = load_part(
        "AutoModelForCausalLM", name, dtype=torch.float32, output_loading_info=True
    )
    if report["missing_keys"]:  # they would be random
        raise UserError(f"it lacks the weight {min(report['missing_keys'])}")
    if cache:  # it is about to be deleted, which Windows refuses while a file in it is mapped
        for tensor in [*model.parameters(), *model.buffers()]:
            tensor.data = tensor.data.clone()
    return TheirModel(model.eval()), TheirTokenizer(load_part("AutoTokenizer", tokenizer))
