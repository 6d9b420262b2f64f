"""Turn a caption into a MIDI file, after Text2midi (Bhandari et al. 2025).

An example is a few bars of music as tokens. Its condition is its caption, as a frozen FLAN-T5 reads
it. Whether the music obeys is measured on what can be read off the notes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import checkpoint
import train as loop
from config import Presets
from data import Data, Joined
from devices import choose_machine
from errors import UserError, run_command
from generate import Sampling
from model import GPT
from recipes import common
from recipes.common import mean
from recipes.encoders import FrozenEncoder
from recipes.music import files, midi
from recipes.music.captions import describe, tempo_bin, unknown_terms
from recipes.music.composer import Composer
from recipes.music.corpus import PIECES, Options, prepare_music
from recipes.music.excerpts import Captioned, Excerpts
from recipes.music.midi import Facts
from support.console import say, warn
from support.files import digest, digest_files
from support.flags import flag

PRESETS: Presets = {
    "cpu": dict(
        n_layer=3, n_head=4, n_embd=128, context=192, encoder="google/flan-t5-small",
        batch_size=16, steps=2000, lr=0.005, out="runs/music",
    ),
    "full": dict(
        n_layer=18, n_head=8, n_embd=768, n_inner=1024, context=2048, encoder="google/flan-t5-base",
        out="runs/music",
    ),
}  # fmt: skip
SCORES = ["readable", "tempo", "tempo_within_one", "key", "key_or_relative", "metre", "instruments"]
TRAINING_SAMPLE = 32  # captions scored at each validation
TRAINING_BARS = 8  # composed for each
MAX_BARS = 200  # of a piece that does not end by itself
FIXED_BARS = 16  # of a piece by a model that has not learnt to end one


def prepare(argv: Sequence[str]) -> None:
    """Tokenize pieces, and split them between training, validation and test."""
    parser = common.prepare_parser(prepare, "MidiCaps' JSONL, or MIDI or ABC files or folders")
    prepare_music(common.parse(parser, argv, Options))


def train(argv: Sequence[str]) -> None:
    """Train on prepared folders. `--best key` picks the checkpoint that gets most keys right."""
    refused = "tokenizer", "add_tokens", "max_tokens", "skip_documents"
    settings = common.parse_training(train, argv, PRESETS, "music", refused)
    if not settings.encoder:  # left unset by --init
        before = checkpoint.notes_of(settings.origin).get("encoder")
        settings = replace(settings, encoder=before or PRESETS[settings.preset]["encoder"])
    machine = choose_machine(settings.device, settings.precision)
    encoder = FrozenEncoder(settings.encoder, machine.device, "music", machine.precision == "bf16")
    excerpts = partial(Excerpts, context=settings.context, encoder=encoder)
    training = [excerpts(folder, "train") for folder in settings.data]
    held_out = [excerpts(folder, "val") for folder in settings.val or settings.data]
    first = training[0]
    if any(part.notes != first.notes for part in training + held_out):
        raise UserError(
            "the folders were prepared with different --velocities, or by different versions of "
            "flatgpt; prepare them again alike"
        )

    captions = digest_files(Path(folder, PIECES) for folder in settings.data + settings.val)
    fingerprint = digest([captions, *(part.corpus.fingerprint for part in training + held_out)])
    notes = first.notes | {
        "encoder": common.encoder_name(settings.encoder),
        "start_token": True,
        "known": sorted({term for part in training for term in part.known_terms()}),
    }
    data = Data(
        first.codec.tokenizer, training, Joined(held_out), fingerprint, encoder.width, notes
    )

    def judged(model: GPT, sample: Sequence[Captioned]) -> common.Judged:
        composer = Composer(model, encoder, notes, Sampling(temperature=1), TRAINING_BARS)
        written = map(first.codec.decode, composer.compose([item.caption for item in sample]))
        return list(map(judge, written, [item.facts for item in sample]))

    sample = held_out[0].openings(TRAINING_SAMPLE, TRAINING_BARS)
    loop.train(settings, data, common.evaluation(SCORES, sample, judged))


@dataclass(frozen=True)
class Composing(common.Using):
    bars: int | None = flag(
        None, f"the length of a piece (default: until it ends, up to {MAX_BARS})", least=1
    )
    temperature: float = flag(1.0, "0 always takes the likeliest token; 1 follows the model")
    top_p: float = flag(1.0, "choose among the fewest tokens with this much probability")
    seed: int = flag(0, "the same seed gives the same music")


def _load(flags: Composing) -> Composer:
    sampling = Sampling(temperature=flags.temperature, top_p=flags.top_p, seed=flags.seed)
    loaded = flags.load()
    notes: Any = loaded.notes
    if "remi" not in notes or "encoder" not in notes:
        raise UserError(f"{flags.model} is not a model from: {common.spelled('music', 'train')}")
    encoder = FrozenEncoder(notes["encoder"], loaded.model.head.device, "music")
    may_end = "ends" in notes and not flags.bars
    bars = flags.bars or (MAX_BARS if may_end else FIXED_BARS)
    return Composer(loaded.model, encoder, notes, sampling, bars, may_end)


@dataclass(frozen=True)
class Generating(Composing):
    caption: str = ""
    out: Path = flag(Path("music.mid"), "the file to write")


def generate(argv: Sequence[str]) -> None:
    """Write a MIDI file for a caption, and its piano roll beside it."""
    parser = common.model_parser(generate)
    parser.add_argument("--caption", required=True, help="what the music should be like")
    flags = common.parse(parser, argv, Generating)
    if not flags.caption.strip() or flags.out.suffix.lower() not in (".mid", ".midi"):
        raise UserError("give a --caption with words in it, and an --out that ends in .mid")
    composer = _load(flags)
    if (known := composer.notes.get("known")) and (unknown := unknown_terms(flags.caption, known)):
        warn(f"the model was trained on little or no music like this: {', '.join(unknown)}")
    codec = midi.codec_of(composer.notes)
    [ids] = composer.compose([flags.caption])
    if composer.may_end and ids[-1] != codec.end:
        warn(f"the piece had not ended after {MAX_BARS} bars, and is cut there; see --bars")
    if (score := codec.decode(ids)) is None:
        raise UserError("the model wrote no notes; try another --seed, or train it for longer")
    heard = midi.facts_of(score)
    say(f"it came out as: {describe(heard)}")
    picture = flags.out.with_suffix(".png")
    midi.draw_piano_roll(score, flags.caption, picture)
    midi.sign_key(score, heard)
    flags.out.write_bytes(score.dumps_midi())
    print(flags.out, picture, sep="\n")


@dataclass(frozen=True)
class Scoring(Composing):
    data: str = ""
    limit: int = flag(200, "how many captions to compose for", least=1)
    save: Path | None = flag(None, "keep the MIDI files in this folder")


def score(argv: Sequence[str]) -> None:
    """Compose for the test pieces' captions, and print how often the music is as they say."""
    parser = common.model_parser(score)
    parser.add_argument("--data", required=True, help="a prepared folder")
    flags = common.parse(parser, argv, Scoring)
    composer = _load(flags)
    test = Excerpts(flags.data, "test", composer.model.config.context, composer.encoder)
    real, captions, wanted = zip(*test.openings(flags.limit, composer.bars), strict=True)
    written = composer.compose(captions)
    codec = midi.codec_of(composer.notes)  # the folder's tokens may be others
    pieces, real_pieces = list(map(codec.decode, written)), list(map(test.codec.decode, real))
    if flags.save:
        flags.save.mkdir(parents=True, exist_ok=True)
        for number, piece in enumerate(pieces):
            if piece:
                (flags.save / f"{number:04}.mid").write_bytes(piece.dumps_midi())

    # The model's scores lie between the real pieces' and its own against other captions.
    own, ceiling = shares(pieces, wanted), shares(real_pieces, wanted)
    floor = shares(pieces, [wanted[i] for i in np.random.default_rng(0).permutation(len(wanted))])
    found = {
        "captions": len(wanted),
        "pieces": min(len(wanted), len(test.pieces)),
        "minor_captions": sum(facts.minor for facts in wanted),
        "readable": own.pop("readable"),
    }
    for name in own:
        found |= {name: own[name], f"{name}_ceiling": ceiling[name], f"{name}_floor": floor[name]}
    found |= {
        "repeated": repeated_notes(pieces),
        "repeated_real": repeated_notes(real_pieces),
        "ended": mean([codec.end in ids for ids in written]),
        "ended_real": mean([codec.end in ids for ids in real]),
    }
    common.print_scores(found)


def judge(score: Any, want: Facts) -> dict[str, float]:
    """Tokens that spelled no music (None) count as 0 in each score."""
    if score is None:
        return dict.fromkeys(SCORES, 0)
    got = midi.facts_of(score)
    bins_apart = abs(tempo_bin(got.tempo) - tempo_bin(want.tempo))
    return dict(
        readable=True,
        tempo=bins_apart == 0,
        tempo_within_one=bins_apart <= 1,
        key=got.tonic == want.tonic and got.minor == want.minor,
        key_or_relative=got.sharps == want.sharps,
        metre=got.metre == want.metre,
        instruments=got.programs == want.programs,
    )


def shares(scores: Sequence[Any], wanted: Sequence[Facts]) -> dict[str, float | None]:
    """Each score as a share, and the key's also over the major and the minor captions apart."""
    judged = list(map(judge, scores, wanted))
    found = {name: mean([item[name] for item in judged]) for name in SCORES}
    for mode in "major", "minor":
        pairs = zip(judged, wanted, strict=True)
        found[f"key_{mode}"] = mean([item["key"] for item, want in pairs if want.mode == mode])
    return found


def repeated_notes(scores: Sequence[Any]) -> float:
    """The share of a piece's notes, in each track's top line, that repeat the pitch before them;
    averaged over the pieces. One note, struck for ever, would be in a key but no music."""
    each = []
    for score in filter(None, scores):
        lines = [midi.top_line(track) for track in score.tracks if not track.is_drum]
        if steps := [step for line in lines for step in np.diff(line)]:
            each.append(steps.count(0) / len(steps))
    return mean(each) or 0.0


def demo(argv: Sequence[str]) -> None:
    """Prepare, train, generate and score on the tunes, chorales and quartets of music21."""
    args, flags = common.demo_parser(demo, "runs/music-demo").parse_known_args(argv)
    data = args.out / "data"
    run = args.out / "run"
    show = partial(common.demonstrate, "music")
    show(prepare, *files.gather_bundled(args.out / "scores"), "--out", data, "--velocities", 0)
    show(train, "--data", data, "--out", run, *flags)
    caption = "A lively jig in E minor and 6/8 time, for the fiddle."
    show(generate, run, "--caption", caption, "--out", args.out / "tune.mid")
    show(score, run, "--data", data)


def main(argv: Sequence[str] | None = None) -> None:
    common.run_verb(__doc__, argv, demo, prepare, train, generate, score)


if __name__ == "__main__":
    run_command(main)
