"""From a recording to audio tokens."""

import json

import numpy as np
import pytest
from helpers import write_tones

from recipes.speech import audio


def test_rate_channels_format_and_volume_do_not_matter(tmp_path):
    words = ["low", "top", "mid"]
    plain = audio.read_clip(write_tones(tmp_path / "a.wav", words))
    for name, rate in ("b.flac", 44100), ("c.wav", 8000):
        other = audio.read_clip(write_tones(tmp_path / name, words, rate, channels=2, volume=0.25))
        assert 2 * other == pytest.approx(plain, abs=5e-3)
    assert audio.cepstra(plain / 8, 2) == pytest.approx(audio.cepstra(plain, 2), abs=1e-3)


def test_kmeans_ends_with_each_centre_at_the_mean_of_its_vectors():
    vectors = (
        np.repeat([[0, 0], [9, 9]], 50, axis=0) + np.random.default_rng(0).normal(size=(100, 2))
    ).astype(np.float32)
    codebook = audio.Codebook.from_json(
        json.loads(json.dumps(audio.Codebook.fit(audio.Features(), vectors, 2).to_json()))
    )
    tokens = codebook.tokens(vectors)
    assert len(set(tokens[:50])) == len(set(tokens[50:])) == 1 and tokens[0] != tokens[50]
    assert codebook.centres[tokens[0]] * codebook.scale == pytest.approx(
        vectors[:50].mean(axis=0), abs=1e-4
    )


def test_a_hub_encoders_layer_can_take_the_features_place(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = dict(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=8,
        conv_dim=[4] * 7,
    )
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    path = write_tones(tmp_path / "a.wav", ["low"] * 10)
    one, again, other = (audio.Features(str(tmp_path), layer, 25).of(path) for layer in (1, 1, 2))
    assert one.shape == (25, 16) and np.array_equal(one, again) and not np.array_equal(one, other)
