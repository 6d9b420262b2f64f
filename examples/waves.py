"""A new kind of data: a noisy wave goes in as a condition, and "square, 3 cycles" comes out.

    python -m examples.waves

The loop asks three things of a kind of data: a tokenizer, datasets that give examples, and perhaps
a score of its own. Resuming, several ranks and checkpoints come with the loop.
"""

from collections.abc import Callable

import numpy as np

from config import make_settings
from data import Data, Example
from devices import Machine
from generate import Sampling, generate
from model import GPT
from tokenizer import Tokenizer
from train import Evaluation, train

SHAPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sine": np.sin,
    "square": lambda t: np.sign(np.sin(t)),
    "saw": lambda t: t / np.pi % 2 - 1,
}
KINDS = [(shape, cycles) for shape in SHAPES for cycles in (2, 3, 4, 5)]
SAMPLES = 64
BYTES = Tokenizer.from_merges()


class Waves:
    def __len__(self) -> int:
        return 10 * len(KINDS)

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        # Training gives a new seed each time, and so a new wave. Validation gives none.
        return list(map(self.example, indices, indices if seeds is None else seeds))

    def example(self, index: int, seed: int) -> Example:
        (shape, cycles), random = KINDS[index % len(KINDS)], np.random.default_rng(seed)
        angles = 2 * np.pi * (cycles * np.arange(SAMPLES) / SAMPLES + random.random())
        wave = SHAPES[shape](angles) + random.normal(0, 0.05, SAMPLES)
        ids = [BYTES.start, *BYTES.encode(f"{shape}, {cycles} cycles"), BYTES.end]
        return Example.of(ids, condition=wave[None])  # one vector, SAMPLES wide


def evaluate(model: GPT, machine: Machine) -> dict[str, float]:
    examples = Waves().examples(np.arange(len(Waves())))
    prompts = [[BYTES.start]] * len(examples)
    conditions = [e.condition for e in examples if e.condition is not None]
    written = generate(model, BYTES, prompts, Sampling(20, temperature=0), conditions)
    right = [ids == e.ids[1:-1].tolist() for ids, e in zip(written, examples, strict=True)]
    return {"exact": sum(right) / len(right)}


def main() -> None:
    # Attention needs several vectors to choose from, so the model spreads the one over four slots.
    settings = make_settings(
        n_layer=2, n_head=2, n_embd=64, context=20, slots=4,
        steps=150, batch_size=32, eval_every=50, out="runs/waves",
    )  # fmt: skip
    # A run resumes only on data with the same fingerprint: change it when you change the waves.
    data = Data(BYTES, [Waves()], Waves(), fingerprint="waves 1", condition_width=SAMPLES)
    train(settings, data, Evaluation(["exact"], evaluate, lower_is_better={"exact": False}))


if __name__ == "__main__":
    main()
