"""From a recording to audio tokens."""

import json

import numpy as np
import pytest
import torch
from helpers import CPU, tiny_wav2vec2, write_tones

from devices import Machine
from errors import UserError
from recipes.speech import audio, listening
from recipes.speech.manifests import Utterance
from support.console import Skipped


def parts_of(path):
    return list(audio.read_parts(Utterance(path=path)))


def test_rate_channels_format_and_volume_do_not_matter(tmp_path):
    words = ["low", "top", "mid"]
    [plain] = parts_of(write_tones(tmp_path / "a.wav", words))
    for name, rate in ("b.flac", 44100), ("c.wav", 8000):
        [other] = parts_of(write_tones(tmp_path / name, words, rate, channels=2, volume=0.25))
        assert 2 * other == pytest.approx(plain, abs=5e-3)
    assert audio.cepstra(plain / 8, 50) == pytest.approx(audio.cepstra(plain, 50), abs=1e-3)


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


def test_a_rare_sound_gets_a_token_of_its_own():
    vectors = np.random.default_rng(0).normal(size=(160, 2)).astype(np.float32)
    vectors[:3] += [[300, 0], [0, 300], [-300, -300]]
    tokens = audio.Codebook.fit(audio.Features(), vectors, 4).tokens(vectors)
    assert len(set(tokens[:4])) == 4 and len(set(tokens[3:])) == 1


def test_a_long_recording_is_cut_where_it_is_quiet_and_loses_nothing(tmp_path):
    samples = np.random.default_rng(0).uniform(-1, 1, 70 * audio.RATE).astype(np.float32)
    for second in 22, 47:
        samples[second * audio.RATE :][: audio.RATE // 4] = 0
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", samples, audio.RATE, "FLOAT")
    parts = parts_of(tmp_path / "a.wav")
    assert np.array_equal(np.concatenate(parts), samples)
    assert [len(part) / audio.RATE for part in parts] == pytest.approx([22.1, 25, 22.9], abs=0.1)


@pytest.mark.parametrize("stable", [False, True])
def test_a_clip_gets_the_librarys_own_layer_and_stops_there(stable, tmp_path, device):
    model = tiny_wav2vec2(tmp_path, do_stable_layer_norm=stable)
    features = listening.choose_features(str(tmp_path), 1, 25)
    encoder = listening.Encoder(features, Machine(device))
    encoder.model.encoder.layers[1].forward = None
    clips = [np.random.default_rng(n).normal(size=n).astype(np.float32) for n in (9000, 4000, 6500)]
    for clip in clips:
        vectors, letters, _ = encoder.hear(clip)
        wave = torch.tensor((clip - clip.mean()) / clip.std())[None]
        alone = model(wave, output_hidden_states=True).hidden_states[1][0, ::2].detach()
        np.testing.assert_allclose(vectors, alone, atol=1e-4)
        assert len(vectors) == len(letters) == pytest.approx(len(clip) / 640, abs=1)
    with pytest.raises(UserError, match="--layer 3 is beyond the 2"):
        listening.choose_features(str(tmp_path), 3, 25)


def test_a_ctc_head_keeps_one_vector_for_each_letter_that_the_library_decodes(tmp_path, device):
    model = tiny_wav2vec2(tmp_path, "Wav2Vec2ForCTC")
    features = listening.choose_features(str(tmp_path), None, 50)
    assert (features.ctc, features.layer) == (True, 2)
    clips = [np.random.default_rng(n).normal(size=n).astype(np.float32) for n in (19000, 9000)]
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    found = map(listening.Encoder(features, Machine(device)).hear, clips)
    for clip, (vectors, letters, logits) in zip(clips, found, strict=True):
        whole = model(torch.tensor((clip - clip.mean()) / clip.std())[None]).logits[0].detach()
        np.testing.assert_allclose(np.concatenate(logits), whole, atol=2e-3)
        assert "".join("_ ab"[own[0].argmax()] for own in logits[1:]) == letters[1:]
        ids = whole.argmax(dim=1)
        assert letters.split() == tokenizer.decode(ids).lower().split()
        assert " " in letters.strip() and len(letters) < len(ids)
        again = model.lm_head(torch.tensor(vectors)).argmax(dim=1)
        assert "".join("_ ab"[id] for id in again) == letters


@pytest.mark.hub
def test_whisper_hears_all_of_a_long_clip(tmp_path):
    features = listening.choose_features("openai/whisper-tiny", 1, 50)
    path = write_tones(tmp_path / "a.wav", ["low"] * 300 + ["top"] * 20)
    [(_, vectors)] = listening.listen([Utterance(path=path)], features, Machine(CPU), Skipped())
    assert len(vectors) == pytest.approx(32 * 50, abs=1)
    early, later, last = (vectors[at : at + 50].mean(axis=0) for at in (200, 400, 1540))
    assert np.linalg.norm(last - later) > np.linalg.norm(early - later)
