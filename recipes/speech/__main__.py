"""Speech to text with the same GPT-2: sound is only more tokens, and the transcript follows them.

A list of rare words before the transcript helps the model spell names that it has never heard.
"""

import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

import checkpoint
import train as loop
from bpe import learn_merges
from config import Parser, Presets, Settings, given_flags
from core.console import Skipped, is_first_rank, say, warn
from core.files import digest, digest_files
from data import Data, Joined
from devices import Machine, choose_machine
from errors import UserError, run_command
from ingest.corpora import make_tokenizer, merges_wanted
from ingest.sources import VALIDATION, is_prepared
from model import GPT
from recipes import common
from recipes.speech import corpus, manifests, voices, wer
from recipes.speech.corpus import UTTERANCES, Options, Prepared, SpeechNotes
from recipes.speech.decoding import Transcriber
from recipes.speech.manifests import Utterance, read_utterances
from recipes.speech.rows import Rows, Tasks
from recipes.speech.tasks import Prompter
from tokenizer import Tokenizer

PRESETS: Presets = {
    "cpu": dict(
        n_layer=4, n_head=4, n_embd=128, n_inner=256, context=384, tokenizer="bytes",
        positions="sinusoids", batch_size=8, steps=9000, warmup_steps=30, lr=0.002, muon_lr=0.01,
        weight_decay=0.03, best="wer",
    ),
    "full": dict(n_layer=16, n_head=16, n_embd=1024, context=2048, best="wer"),
}  # fmt: skip
TRAINING_SAMPLE = 100  # utterances scored at each validation, greedily
BEAMS = 8
RECORDINGS = (".wav", ".flac", ".ogg", ".mp3")
SCORES = ["wer", "cer", "u_wer", "b_wer", "entity_precision", "entity_recall", "entity_f1"]


@dataclass(frozen=True)
class SpeechSettings(Tasks, Settings):
    """The flags of train.py, and this recipe's own."""


def prepare(argv: Sequence[str]) -> None:
    """Fit the audio tokens on the training split, and turn every recording into them."""
    kinds = "manifests, tables or LibriSpeech folders"
    parser = common.prepare_parser(prepare.__doc__, kinds, Options)
    add = parser.add_argument
    add("--val", nargs="+", default=[], metavar="SOURCE", help="(default: a twentieth, held out)")
    add("--device", default="auto", help="for a Hub encoder: cuda, mps or cpu")
    args = parser.parse_args(argv)
    options = Options(**given_flags(args, Options))
    corpus.prepare_speech(args.sources, args.val, args.out, options, choose_machine(args.device))


def train(argv: Sequence[str]) -> None:
    """Train on prepared folders, from scratch or from --init. The lowest WER is the best."""
    settings = common.parse_training(train.__doc__, argv, PRESETS, "speech", SpeechSettings)
    common.refuse_flags(settings, "encoder", "max_tokens", "skip_documents")
    folders = {name: Prepared(Path(name)) for name in settings.data + settings.val}
    sources = [folders[name] for name in settings.data]
    earlier = cast(SpeechNotes, checkpoint.notes_of(settings.origin) if settings.init else {})
    notes = _shared_audio([earlier, *(folder.notes for folder in folders.values())])
    common_words, rare_words = corpus.word_lists(sources, settings.rare_words)
    common_words = sorted({*common_words, *earlier.get("common_words", [])} - set(rare_words))
    tokenizer = _text_tokenizer(settings, sources).with_tokens(settings.add_tokens)
    prompter = Prompter(tokenizer, notes["audio_tokens"], common_words, rare_words)

    def dataset(name: str, split: str) -> Rows:
        return Rows(folders[name], split, prompter, settings, settings.context)

    training = [dataset(name, "train") for name in settings.data]
    # A folder that is only validated on counts whole.
    held_out = [
        dataset(name, "val" if name in settings.data else "all")
        for name in settings.val or settings.data
    ]
    _report(settings, [name for part in training + held_out for name in part.too_long])
    untrained = _untrained(settings, sources, rare_words)
    notes["untrained"] = [task for task in untrained if task in earlier.get("untrained", untrained)]
    pool = [(part, number) for part in held_out for number in part.numbers]
    chosen = np.random.default_rng(0).permutation(len(pool))[:TRAINING_SAMPLE]
    sample = [pool[index][0].folder[pool[index][1]] for index in chosen]
    run_rows = (settings.resumed_steps or settings.steps or math.inf) * (
        settings.batch_size or math.inf
    )
    n_drills = min(settings.drill, run_rows / 10) * ("biased" not in untrained)
    random = np.random.default_rng(settings.seed)
    drills = [training[0].drill(random) for _ in range(int(n_drills))]

    def evaluate(model: GPT, machine: Machine) -> dict[str, float]:
        own = sample[machine.rank :: machine.world]
        counts = Transcriber(model, prompter, notes).measure(own, [[]] * len(own))
        totals = machine.sum([counts[name] for name in wer.COUNTS]).astype(int).tolist()
        rates = wer.rates(Counter(dict(zip(wer.COUNTS, totals, strict=True))))
        return {name: rate for name, rate in rates.items() if rate is not None}

    contents = [
        digest_files([Path(name) / UTTERANCES]) + f.corpus.fingerprint
        for name, f in folders.items()
    ]
    fingerprint = digest([contents, rare_words, *settings.migrated.get("hashed_tasks", [])])
    longest = max(earlier.get("longest", 0), *(part.longest for part in training))
    notes.update({"common_words": common_words, "start_token": True, "longest": longest})
    notes.update({"list_size": settings.list_size, "list_first": True})
    data = Data(prompter.tokenizer, training, Joined(held_out), fingerprint, 0, notes, drills)
    loop.train(settings, data, loop.Evaluation(SCORES, evaluate))


def _untrained(tasks: Tasks, sources: Sequence[Prepared], rare_words: Sequence[str]) -> list[str]:
    labelled = any(line["entities"] is not None for folder in sources for line in folder.lines)
    found = []
    for task, weight, missing in [
        ("biased", tasks.task_weights[1], not rare_words and "rare words; see --rare-words"),
        ("entities", tasks.task_weights[2], not labelled and "rows with entities"),
    ]:
        if weight and missing:
            warn(f"the {task} task is not trained, because there are no {missing}")
        if missing or not weight:
            found.append(task)
    return found


def _shared_audio(all_notes: Sequence[SpeechNotes]) -> SpeechNotes:
    """The audio tokens that folders and models share. A codec gets the largest size seen."""
    speech = [notes for notes in all_notes if notes.get("recipe") == "speech"]
    if any(notes["codebook"] != speech[0]["codebook"] for notes in speech):
        raise UserError(
            "the folders and --init differ in their audio tokens; prepare with --audio-like"
        )
    size = max(notes["audio_tokens"] for notes in speech)
    return {"recipe": "speech", "codebook": speech[0]["codebook"], "audio_tokens": size}


def _report(settings: Settings, too_long: Sequence[str]) -> None:
    if too_long and is_first_rank():
        skipped = common.Rejects(Path(settings.out))
        for name in too_long:
            skipped.add(f"utterances that do not fit in --context {settings.context}", name)
        skipped.report()
        say(f"they are listed in {skipped.path}")


def _text_tokenizer(settings: Settings, folders: Sequence[Prepared]) -> Tokenizer:
    if settings.origin != settings.init or (settings.init and not settings.tokenizer):
        return checkpoint.tokenizer_of(settings.origin)
    name = settings.tokenizer or settings.preset_tokenizer
    if name.startswith("bpe:"):
        texts = (folder.lines[n]["text"] for folder in folders for n in folder.numbers("train"))
        return Tokenizer.from_merges(learn_merges(texts, merges_wanted(name)))
    return make_tokenizer(name, [], settings)


def generate(argv: Sequence[str]) -> None:
    """Print each recording's name and its transcript, with a tab between."""
    parser = _model_parser(generate.__doc__)
    add = parser.add_argument
    add("audio", nargs="+", metavar="AUDIO", help="WAV or FLAC files, or what `prepare` takes")
    add("--words", nargs="+", default=[], metavar="LIST", help="rare words, or a file of them")
    add("--entities", action="store_true", help="mark people, places and organisations")
    args = parser.parse_args(argv)
    words = _listed_words(args.words)
    (transcriber, notes, machine), skipped = _load(args), Skipped()
    for task, flag, asked in ("biased", "words", words), ("entities", "entities", args.entities):
        if asked and task in notes.get("untrained", []):
            warn(f"{args.model} was not trained on the {task} task, so --{flag} may do harm")
    named = [u for name in args.audio for u in _recordings(name, skipped)]
    for chunk in common.chunks(corpus.with_audio(named, notes, machine, skipped), 256):
        chunk = [utterance for utterance in chunk if _fits(utterance, transcriber, skipped)]
        texts = transcriber.transcribe(chunk, [words] * len(chunk), args.entities, args.favour)
        for utterance, text in zip(chunk, texts, strict=True):
            print(utterance.name, text, sep="\t", flush=True)
    if skipped.counts:
        skipped.report()
        sys.exit(1)


def score(argv: Sequence[str]) -> None:
    """Print error rates in percent with their counts: of a model, or of any system's output."""
    parser = _model_parser(score.__doc__, optional=True)
    add = parser.add_argument
    add("--data", metavar="SOURCE", help="what `prepare` takes, or its folder's held-out part")
    add("--list-size", type=int, default=0, metavar="N", help="give lists of N words")
    add("--rare-words", type=Path, metavar="FILE", help="distractors (default: the data's own)")
    add("--refs", type=Path, metavar="REFS.tsv", help="the biasing benchmark's references")
    add("--hyps", type=Path, metavar="HYPS.tsv", help="a system's transcripts of them")
    args = parser.parse_args(argv)
    if args.refs and args.hyps and not args.model:
        found = _scores(wer.count_files(args.refs, args.hyps))
    elif args.model and args.data and args.list_size >= 0 and not (args.refs or args.hyps):
        found = _score_model(args)
    else:
        parser.error("give a MODEL with --data, or --refs with --hyps")
    common.print_scores(found)


def _scores(counts: Counter[str]) -> dict[str, Any]:
    return wer.rates(counts) | {name: counts[name] for name in wer.COUNTS}


def _score_model(args: Any) -> dict[str, Any]:
    (transcriber, notes, machine), skipped = _load(args), Skipped()
    prompter = transcriber.prompter
    if is_prepared(args.data):
        folder = Prepared(Path(args.data))
        if (
            folder.notes["codebook"] != notes["codebook"]
            or folder.notes["audio_tokens"] > notes["audio_tokens"]
        ):
            raise UserError(f"{args.data} has other audio tokens than the model; give its manifest")
        utterances = [folder[number] for number in folder.numbers("val")]
    else:
        if split := manifests.held_out(args.data, ["test", *VALIDATION]):
            say(f"{args.data} has several splits; scoring {split}")
        listed = list(read_utterances(split or args.data, skipped))
        utterances = list(corpus.with_audio(listed, notes, machine, skipped))
    own_rare = sorted({word for utterance in utterances for word in prompter.rare_words(utterance)})
    prompter.distractors = corpus.read_words(args.rare_words) if args.rare_words else own_rare
    utterances = [utterance for utterance in utterances if _fits(utterance, transcriber, skipped)]
    skipped.report()
    if not utterances:
        raise UserError(f"{args.data} has no utterance that can be scored")
    random = np.random.default_rng(0)
    lists = [prompter.draw_list(u, args.list_size, True, random) for u in utterances]
    counts = transcriber.measure(utterances, lists, args.favour)
    found = _scores(counts + Counter(utterances=len(utterances), skipped=skipped.counts.total()))
    if transcriber.ctc:  # the baseline: what the encoder's own head makes of the recordings
        counts = transcriber.word_errors(utterances, [u.letters for u in utterances])
        found |= {f"ctc_{name}": wer.rates(counts)[name] for name in ("wer", "u_wer", "b_wer")}
    return found


def _model_parser(description: str | None, optional: bool = False) -> Parser:
    parser = common.model_parser(description, optional)
    add = parser.add_argument
    add("--beams", type=int, default=BEAMS, metavar="K", help=f"1 is greedy (default: {BEAMS})")
    add("--favour", action="store_true", help="also favour the listed words in a second pass")
    return parser


def _load(args: Any) -> tuple[Transcriber, SpeechNotes, Machine]:
    """With the machine for the encoder, which computes in the precision that `prepare` takes."""
    if not 1 <= args.beams <= 64:
        raise UserError("--beams must be from 1 to 64")
    loaded, _ = common.load_model(args)
    notes = corpus.speech_notes(loaded.notes, args.model)
    prompter = Prompter(
        loaded.tokenizer, notes["audio_tokens"], notes["common_words"], [], notes["list_first"]
    )
    transcriber = Transcriber(loaded.model, prompter, notes, args.beams)
    return transcriber, notes, choose_machine(args.device)


def _recordings(name: str, skipped: Skipped) -> Iterable[Utterance]:
    if name.lower().endswith(RECORDINGS):
        return [Utterance(name, "", path=Path(name))]
    return read_utterances(name, skipped, need_text=False)


def _listed_words(given: Sequence[str]) -> list[str]:
    """Words and files of them, in any mix. What looks like a file's name must be one."""
    words = []
    for text in given:
        if text.lower().endswith(RECORDINGS):
            raise UserError(f"{text} is a recording; give it before --words")
        alone = len(given) == 1 and (os.path.isfile(text) or "/" in text)
        is_file = alone or text.lower().endswith((".txt", ".csv", ".tsv"))
        words += corpus.read_words(Path(text)) if is_file else corpus.split_words(text)
    return list(dict.fromkeys(words))


def _fits(utterance: Utterance, transcriber: Transcriber, skipped: Skipped) -> bool:
    """A recording is cut to fit. A codec's tokens show no pauses to cut at."""
    fits = bool(utterance.letters) or len(utterance.audio) + 3 < transcriber.context
    if not fits:
        reason = f"utterances that fill the context of {transcriber.context} (cut them shorter)"
        skipped.add(reason, utterance.name)
    return fits


def demo(argv: Sequence[str]) -> None:
    """Prepare, train, generate and score on sentences that espeak-ng speaks."""
    parser = common.demo_parser(demo.__doc__, "speech")
    parser.add_argument("--names", type=Path, metavar="FILE", help="real names, from a CoNLL file")
    args, flags = parser.parse_known_args(argv)
    spoken, data, run = args.out / "spoken", args.out / "data", args.out / "run"
    names = voices.labelled_names(args.names) if args.names else voices.made_up_names()
    voices.speak_corpus(spoken, names, sentences=15_000)
    show = partial(common.demonstrate, "speech")
    show(prepare, spoken / "train.jsonl", "--out", data, "--per-second", "25")
    show(train, "--data", data, "--out", run, *flags)
    show(generate, run, *sorted(spoken.glob("test-*.wav"))[:3], "--entities")
    for bias in [], ["--list-size", "25"], ["--list-size", "25", "--favour"]:
        show(score, run, "--data", spoken / "test.jsonl", *bias)


def main(argv: Sequence[str] | None = None) -> None:
    common.run_verb(__doc__, argv, demo, prepare, train, generate, score)


if __name__ == "__main__":
    run_command(main)
