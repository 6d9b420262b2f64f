"""Beam search equals greedy decoding at its narrowest, and trying everything at its widest."""

from itertools import product

import numpy as np
import pytest
import torch
from helpers import BYTES, random_model

from generate import Sampling, next_tokens
from model import Condition
from recipes.beams import beam_search

PROMPTS = [[5], [9, 8, 7, 6, 5], [1, 2, 3]]


def test_one_beam_is_greedy_and_stops_at_the_end_of_the_context():
    model, allowed = random_model(), torch.arange(257) < 256
    model.wte.weight.data[256] = 0  # so that the end is never the likeliest
    found = beam_search(model, PROMPTS, 1, 99, 256, allowed)
    for prompt, [ids] in zip(PROMPTS, found, strict=True):
        sampling = Sampling(model.config.context - len(prompt), temperature=0)
        assert ids == sum(next_tokens(model, BYTES, [prompt], sampling), [])


def test_enough_beams_find_the_likeliest_of_all():
    end, letters, allowed, beats_greedy = 0, (1, 2, 3), torch.arange(257) < 4, 0
    every = [ids for n in range(4) for ids in product(letters, repeat=n)]
    for seed in range(8):
        torch.manual_seed(seed)
        model = random_model()
        for parameter in model.parameters():
            parameter.data += 0.4 * torch.randn_like(parameter)

        def log_p(prompt, ids, model=model):
            new = [*ids, end][:3]
            logits = model(torch.tensor([prompt + new]))[0, len(prompt) - 1 : -1, :4]
            return logits.log_softmax(1)[range(len(new)), new].sum().item()

        wide, greedy = (
            [beams[0] for beams in beam_search(model, PROMPTS, K, 3, end, allowed)] for K in (16, 1)
        )
        for prompt, ids in zip(PROMPTS, wide, strict=True):
            best = max(log_p(prompt, other) for other in every)
            assert log_p(prompt, ids) == pytest.approx(best, abs=1e-4)
        beats_greedy += wide != greedy
    assert beats_greedy


def test_every_beam_reads_its_own_prompts_condition_and_they_come_in_order():
    model, allowed = random_model(condition_width=3), torch.arange(257) < 3
    conditions = [np.random.default_rng(n).normal(0, 5, (n, 3)) for n in (1, 3)]
    every = [list(ids) for n in range(4) for ids in product((1, 2), repeat=n)]

    def log_p(ids, vectors):
        new = [*ids, 0][:3]
        mask = torch.ones(1, len(vectors), dtype=torch.bool)
        condition = Condition(torch.tensor(vectors[None]).float(), mask)
        logits = model(torch.tensor([[5, *new]]), condition=condition)[0, :-1, :3]
        return logits.log_softmax(1)[range(len(new)), new].sum().item()

    expected = [sorted(every, key=lambda ids: -log_p(ids, c))[:6] for c in conditions]
    assert expected[0] != expected[1]
    found = beam_search(model, [[5], [5]], 15, 3, 0, allowed, conditions)
    assert [beams[:6] for beams in found] == expected
