"""Beam search equals greedy decoding at its narrowest, and trying everything at its widest."""

from itertools import product

import pytest
import torch
from helpers import BYTES, random_model

from generate import Sampling, next_tokens
from recipes.beams import beam_search

PROMPTS = [[5], [9, 8, 7, 6, 5], [1, 2, 3]]


def test_one_beam_is_greedy_and_stops_at_the_end_of_the_context():
    model, allowed = random_model(), torch.arange(257) < 256
    model.wte.weight.data[256] = 0  # so that the end is never the likeliest
    found = beam_search(model, PROMPTS, 1, 99, 256, allowed)
    for prompt, ids in zip(PROMPTS, found, strict=True):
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

        wide, greedy = (beam_search(model, PROMPTS, K, 3, end, allowed) for K in (16, 1))
        for prompt, ids in zip(PROMPTS, wide, strict=True):
            best = max(log_p(prompt, other) for other in every)
            assert log_p(prompt, ids) == pytest.approx(best, abs=1e-4)
        beats_greedy += wide != greedy
    assert beats_greedy
