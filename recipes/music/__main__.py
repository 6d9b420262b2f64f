"""Turn a caption into a MIDI file, after Text2midi (Bhandari et al. 2025).

An example is a few bars of music as tokens. Its condition is its caption, as a frozen FLAN-T5 reads
it. Whether the music obeys is measured on what can be read off the notes.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

import checkpoint
import train as loop
from config import Parser, Presets, flag_name, given_flags
from core.console import say, warn
from core.files import digest, digest_files
from data import Data, Joined
from devices import Machine, choose_machine
from errors import UserError, run_command
from generate import Sampling
from model import GPT
from recipes import common
from recipes.encoders import FrozenEncoder
from recipes.music import bundled, midi
from recipes.music.captions import describe, sentences, unknown_terms
from recipes.music.composer import compose
from recipes.music.corpus import PIECES, MusicNotes, Options, prepare_music
from recipes.music.excerpts import Excerpts
from recipes.music.judging import SCORES, judge, report

PRESETS: Presets = {
    "cpu": dict(
        n_layer=3, n_head=4, n_embd=128, context=192, encoder="google/flan-t5-small",
        batch_size=16, steps=2000, lr=0.005,
    ),
    "full": dict(
        n_layer=18, n_head=8, n_embd=768, n_inner=1024, context=2048, encoder="google/flan-t5-base"
    ),
}  # fmt: skip
SAMPLING = Sampling(temperature=1.0)
TRAINING_SAMPLE, TRAINING_BARS = 32, 8  # the captions scored at each validation, and their length


def prepare(argv: Sequence[str]) -> None:
    """Tokenize pieces, and split them between training, validation and test."""
    kinds = "MidiCaps' JSONL, or MIDI or ABC files or folders"
    args = common.prepare_parser(prepare.__doc__, kinds, Options).parse_args(argv)
    prepare_music(list(map(Path, args.sources)), args.out, Options(**given_flags(args, Options)))


def train(argv: Sequence[str]) -> None:
    """Train on prepared folders. `--best key` picks the checkpoint that gets most keys right."""
    settings = common.parse_training(train.__doc__, argv, PRESETS, "music")
    common.refuse_flags(settings, "tokenizer", "add_tokens", "max_tokens", "skip_documents")
    if not settings.encoder:  # left open by --init
        before = checkpoint.notes_of(settings.origin).get("encoder")
        settings = replace(settings, encoder=before or PRESETS[settings.preset]["encoder"])
    machine = choose_machine(settings.device, settings.precision)
    encoder = FrozenEncoder(settings.encoder, machine.device, "music", machine.precision == "bf16")
    excerpts = partial(Excerpts, context=settings.context, encoder=encoder)
    training = [excerpts(Path(folder), "train") for folder in settings.data]
    held_out = [excerpts(Path(folder), "val") for folder in settings.val or settings.data]
    codec, sample = training[0].codec, held_out[0].openings(TRAINING_SAMPLE, TRAINING_BARS)
    if any(part.codec.description != codec.description for part in training + held_out):
        raise UserError("the folders were prepared with different --velocities")

    def evaluate(model: GPT, machine: Machine) -> dict[str, float]:
        own = sample[machine.rank :: machine.world]
        conditions = encoder.vectors([caption for _, caption, _ in own])
        written = compose(model, codec, conditions, SAMPLING, TRAINING_BARS)
        sums = judge([codec.decode(ids) for ids in written], [facts for *_, facts in own])
        return common.pooled(machine, sums, len(own))

    captions = digest_files(Path(folder) / PIECES for folder in settings.data + settings.val)
    fingerprint = digest([captions, *(part.corpus.fingerprint for part in training + held_out)])
    notes = training[0].notes.copy()
    notes.update({"encoder": common.encoder_name(settings.encoder), "start_token": True})
    notes["known"] = sorted({term for part in training for term in part.known_terms()})
    data = Data(codec.tokenizer, training, Joined(held_out), fingerprint, encoder.width, notes)
    loop.train(settings, data, loop.Evaluation(SCORES, evaluate))


def generate(argv: Sequence[str]) -> None:
    """Write a MIDI file for a caption, and its piano roll beside it."""
    parser = _model_parser(generate.__doc__)
    parser.add_argument("--caption", required=True, help="what the music should be like")
    parser.add_argument("--out", type=Path, default=Path("music.mid"), help="(default: music.mid)")
    args = parser.parse_args(argv)
    if not args.caption.strip() or args.out.suffix.lower() not in (".mid", ".midi"):
        raise UserError("give a --caption with words in it, and an --out that ends in .mid")
    composer = _Composer(args)
    if composer.known and (unknown := unknown_terms(args.caption, composer.known)):
        warn(f"the model was trained on little or no music like this: {', '.join(unknown)}")
    [score] = composer.compose([args.caption])
    if score is None:
        raise UserError("the model wrote no notes; try another --seed, or train it for longer")
    midi.sign_key(score, heard := midi.facts_of(score))
    say(f"it came out as: {describe(heard)}")
    midi.draw_piano_roll(score, args.caption, args.out.with_suffix(".png"))
    args.out.write_bytes(score.dumps_midi())
    print(args.out, args.out.with_suffix(".png"), sep="\n")


def score(argv: Sequence[str]) -> None:
    """Compose for the test pieces' captions, and print how often the music is as they say."""
    parser = _model_parser(score.__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a prepared folder")
    parser.add_argument(
        "--limit", type=int, default=200, metavar="N", help="captions (default: 200)"
    )
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the MIDI files there")
    args = parser.parse_args(argv)
    if args.limit < 1:
        raise UserError("--limit must be at least 1")
    composer = _Composer(args)
    test = Excerpts(args.data, "test", composer.model.config.context, composer.encoder)
    real, captions, wanted = zip(*test.openings(args.limit, args.bars), strict=True)
    written = [piece for some in common.chunks(captions, 256) for piece in composer.compose(some)]
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
        for number, piece in enumerate(written):
            if piece is not None:
                (args.save / f"{number:04}.mid").write_bytes(piece.dumps_midi())
    counts = {"captions": len(wanted), "pieces": min(len(wanted), len(test.numbers))}
    common.print_scores(counts | report(written, list(map(test.codec.decode, real)), wanted))


def _model_parser(description: str | None) -> Parser:
    parser = common.model_parser(description)
    parser.add_argument("--bars", type=int, default=16, metavar="N", help="(default: 16)")
    for name in "temperature", "top_p", "seed":
        default = getattr(SAMPLING, name)
        help = f"for sampling (default: {default})"
        parser.add_argument(flag_name(name), type=type(default), default=default, help=help)
    return parser


class _Composer:
    """The model, its encoder and the sampling that the flags of `generate` and `score` ask for."""

    def __init__(self, args: Any) -> None:
        if args.bars < 1:
            raise UserError("--bars must be at least 1")
        self.bars, self.sampling = args.bars, Sampling(**given_flags(args, Sampling))
        loaded, machine = common.load_model(args)
        self.model, notes = loaded.model, cast(MusicNotes, loaded.notes)
        if notes.get("recipe") != "music" or "encoder" not in notes:
            raise UserError(f"{args.model} is not a model from: {common.spelled('music', 'train')}")
        if "known" not in notes:
            from core import migrate

            notes = migrate.music_notes(notes)
        self.notes, self.known = notes, notes["known"]
        self.codec = midi.open_codec(json.dumps(notes["remi"]))
        self.encoder = FrozenEncoder(notes["encoder"], machine.device, "music")

    def compose(self, captions: Sequence[str]) -> list[Any]:
        """A score for each caption, or None where the model wrote no notes."""
        encode, with_header = self.encoder.vectors, self.notes.get("header", True)
        if self.notes.get("by_sentence"):
            conditions = [np.concatenate(encode(sentences(caption))) for caption in captions]
        else:
            conditions = encode(captions)
        pieces = compose(self.model, self.codec, conditions, self.sampling, self.bars, with_header)
        return list(map(self.codec.decode, pieces))


def demo(argv: Sequence[str]) -> None:
    """Prepare, train, generate and score on the tunes, chorales and quartets of music21."""
    args, flags = common.demo_parser(demo.__doc__, "music").parse_known_args(argv)
    data, run, show = args.out / "data", args.out / "run", partial(common.demonstrate, "music")
    show(prepare, *bundled.gather(args.out / "scores"), "--out", data, "--velocities", "0")
    show(train, "--data", data, "--out", run, *flags)
    caption = "A lively jig in E minor and 6/8 time, for the fiddle."
    show(generate, run, "--caption", caption, "--out", args.out / "tune.mid")
    show(score, run, "--data", data)


def main(argv: Sequence[str] | None = None) -> None:
    common.run_verb(__doc__, argv, demo, prepare, train, generate, score)


if __name__ == "__main__":
    run_command(main)
