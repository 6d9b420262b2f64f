"""Speech to text with the same GPT-2: sound is only more tokens, and the transcript follows them.

A list of rare words before the transcript helps the model spell names that it has never heard.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.random import default_rng

import checkpoint
import train as loop
from bpe import learn_merges
from config import Presets, Reading, Settings
from data import Data, Joined
from devices import Machine, choose_machine
from errors import UserError, run_command
from ingest.dividing import to_score
from ingest.sources import Source, is_prepared
from ingest.survey import find
from ingest.tokenizers import choose_tokenizer, merges_wanted
from model import GPT
from recipes import common
from recipes.speech import corpus, manifests, voices, wer
from recipes.speech.corpus import UTTERANCES, Options, Recordings
from recipes.speech.decoding import Transcriber
from recipes.speech.earlier import add_tasks
from recipes.speech.manifests import Utterance, read_utterances
from recipes.speech.rows import Layout, Rows, Tasks
from recipes.speech.tasks import Prompter, rare_and_common, read_words
from recipes.speech.tokens import CLOSE
from recipes.work import chunks
from support.console import Skipped, is_first_rank, say, warn
from support.files import digest, digest_files
from support.flags import flag
from tokenizer import Tokenizer

PRESETS: Presets = {
    "cpu": dict(
        n_layer=4, n_head=4, n_embd=128, n_inner=256, context=384, tokenizer="bytes",
        positions="sinusoids", batch_size=8, steps=9000, warmup_steps=30, lr=0.002, muon_lr=0.01,
        weight_decay=0.03, best="wer", out="runs/speech",
    ),
    "full": dict(n_layer=16, n_head=16, n_embd=1024, context=2048, best="wer", out="runs/speech"),
}  # fmt: skip
TRAINING_SAMPLE = 100  # utterances scored at each validation, greedily
SCORES = [*wer.rates(Counter()), "listed_b_wer"]


def prepare(argv: Sequence[str]) -> None:
    """Fit the audio tokens on the training split, and turn every recording into them."""
    parser = common.prepare_parser(prepare, "manifests, tables or LibriSpeech folders")
    parser.add_argument("--val", nargs="+", default=(), help="(default: part of the sources)")
    parser.add_argument("--device", default="auto", help="for a Hub encoder: cuda, mps or cpu")
    parser.add_argument("--tokenizer", default="", help="the folder or Hub id that made input_ids")
    corpus.prepare_speech(common.parse(parser, argv, Options))


@dataclass(frozen=True)
class SpeechSettings(Tasks, Settings):
    """The flags of train.py, and this recipe's own."""

    migrate = staticmethod(add_tasks)


def train(argv: Sequence[str]) -> None:
    """Train on prepared folders, from scratch or from --init. The lowest WER is the best."""
    refused = "encoder", "max_tokens", "skip_documents"
    settings = common.parse_training(train, argv, PRESETS, "speech", refused, SpeechSettings)
    folders = {name: Recordings(name) for name in settings.data + settings.val}
    said = [
        Utterance(text=line["text"], rare=line["rare"], labelled=line["labelled"])
        for name in settings.data
        for line in folders[name].lines
        if line["split"] == "train"
    ]
    tokenizer = _text_tokenizer(settings, said)
    earlier: Any = {}
    if settings.init:
        earlier = corpus.speech_notes(checkpoint.notes_of(settings.origin), tokenizer)

    # The prompt.
    audio = corpus.shared_audio([earlier, *(folder.notes for folder in folders.values())])
    usual = dict(list_first=True, start_token=True, entities=False)
    notes = settings.applied_to(usual | earlier | audio, uses_lists=True)
    known = earlier.get("common_words", [])
    rare, notes["common_words"] = rare_and_common(said, settings.rare_words, known)
    notes["list_size"] = settings.list_size
    if settings.task_weights[2] and any(CLOSE in (u.labelled or "") for u in said):
        notes["entities"] = True
    prompter = Prompter(tokenizer, notes, rare)

    # The data. A folder that is only validated on counts whole.
    rows = partial(Rows, prompter, settings, settings.context)
    training = [rows(folders[name], "train") for name in settings.data]
    held_out = [
        rows(folders[name], "val" if name in settings.data else "all")
        for name in settings.val or settings.data
    ]
    too_long = [name for part in training + held_out for name in part.too_long]
    if too_long and is_first_rank():
        skipped = common.Rejects(Path(settings.out))
        for name in too_long:
            skipped.add(f"utterances that do not fit in --context {settings.context}", name)
        skipped.report()
        say(f"they are listed in {skipped.path}")
    notes["longest"] = max(notes.get("longest", 0), *(part.longest for part in training))
    drills = []
    if rare and settings.task_weights[1]:
        steps = settings.resumed_steps or settings.steps or math.inf
        n_drills = min(settings.drill, steps * (settings.batch_size or math.inf) / 10)
        random = default_rng(settings.seed)
        drills = [training[0].drill(random) for _ in range(int(n_drills))]
    contents = [
        digest_files([Path(name, UTTERANCES)]) + folder.corpus.fingerprint
        for name, folder in folders.items()
    ]
    fingerprint = digest([contents, rare, *settings.migrated.get("hashed_tasks", [])])
    data = Data(prompter.tokenizer, training, Joined(held_out), fingerprint, 0, notes, drills)

    # The scores.
    pool = [part.folder[number] for part in held_out for number in part.numbers]
    sample = [pool[index] for index in default_rng(0).permutation(len(pool))[:TRAINING_SAMPLE]]
    # With lists, only the words are scored. Dropping the labels spares decoding the entities.
    unlabelled = [u._replace(labelled=None) for u in sample if rare]
    listed = prompter.with_lists(unlabelled, settings.list_size)

    def evaluate(model: GPT, machine: Machine) -> dict[str, float]:
        def rates_of(utterances: list[Utterance]) -> dict[str, Any]:
            own = utterances[machine.rank :: machine.world]
            counts = Transcriber(model, prompter).measure(own)
            totals = machine.sum([counts[name] for name in wer.COUNTS]).tolist()
            return wer.rates(dict(zip(wer.COUNTS, totals, strict=True)))

        rates = rates_of(sample) | {"listed_b_wer": rates_of(listed)["b_wer"]}
        return {name: rate for name, rate in rates.items() if rate is not None}

    is_error_rate = {name: not name.startswith("entity_") for name in SCORES}
    loop.train(settings, data, loop.Evaluation(SCORES, evaluate, lower_is_better=is_error_rate))


def _text_tokenizer(settings: Settings, said: Sequence[Utterance]) -> Tokenizer:
    """As train.py would choose it for the transcripts. The folders' own has only audio."""
    if settings.origin == settings.init and str(settings.tokenizer).startswith("bpe:"):
        merges = learn_merges((u.text for u in said), merges_wanted(settings.tokenizer))
        return Tokenizer.from_merges(merges).with_tokens(settings.add_tokens)
    return choose_tokenizer(replace(settings, data=(), weights=()), [])


@dataclass(frozen=True)
class Decoding(Layout, common.Tables, common.Using):
    tokenizer: str = flag("", "the folder or Hub id that made input_ids (default: the model)")
    beams: int = flag(8, "1 is greedy", least=1, most=64)
    favour: bool = flag(True, "give listed words a bonus, beside their place in the prompt")
    ctc_weight: float = flag(0.95, "the share of the encoder's CTC head in a score", below=1)

    @property
    def reading(self) -> Reading:
        return Reading(include=manifests.LISTS, rename=self.rename)

    def transcriber(self, uses_lists: bool) -> Transcriber:
        loaded = self.load()
        notes = self.applied_to(corpus.model_notes(self.model), uses_lists)
        if uses_lists and not notes["list_size"]:
            raise UserError(f"{self.model} has no tokens for a list; give it none")
        prompter = Prompter(loaded.tokenizer, notes)
        return Transcriber(loaded.model, prompter, self.beams, self.favour, self.ctc_weight)

    def hear(
        self,
        sources: Sequence[Source],
        notes: corpus.SpeechNotes,
        skipped: Skipped,
        is_scored: bool,
    ) -> Iterator[Utterance]:
        del skipped.counts[common.NOT_INCLUDED]  # the recordings beside a manifest
        tokenizer = checkpoint.tokenizer_of(self.tokenizer or self.model)
        named = read_utterances(sources, self.reading, skipped, tokenizer, is_scored)
        if is_scored:
            named = corpus.unheard(named, self.model, skipped)
        return corpus.with_audio(named, notes, choose_machine(self.device), skipped)


@dataclass(frozen=True)
class Generating(Decoding):
    audio: Sequence[str] = ()
    words: tuple[str, ...] = flag((), "rare words, or files of them")
    entities: bool = flag(False, "mark people, places and organisations")


def generate(argv: Sequence[str]) -> None:
    """Print each recording's name and its transcript, with a tab between."""
    parser = common.model_parser(generate)
    parser.add_argument("audio", nargs="+", help="WAV or FLAC files, or what `prepare` takes")
    flags = common.parse(parser, argv, Generating)
    listed = read_words(*flags.words)
    transcriber = flags.transcriber(uses_lists=bool(listed))
    if flags.entities and not transcriber.notes["entities"]:
        raise UserError(f"{flags.model} was not trained on entity labels; leave out --entities")
    skipped = Skipped()
    found = [find(name, flags.reading, skipped) for name in flags.audio]
    heard = flags.hear(found, transcriber.notes, skipped, is_scored=False)
    for chunk in chunks(transcriber.usable(heard, skipped), 256):
        texts = transcriber.transcribe([u._replace(listed=listed) for u in chunk], flags.entities)
        for utterance, text in zip(chunk, texts, strict=True):
            print(utterance.name, text, sep="\t", flush=True)
    del skipped.counts[manifests.BAD_LABELS]
    if skipped.counts:
        skipped.report()
        sys.exit(1)


@dataclass(frozen=True)
class Scoring(Decoding):
    data: str = flag("", "what `prepare` takes, or a prepared folder for its held-out part")
    list_size: int = flag(0, "give lists of N words")
    rare_words: Path | None = flag(None, "a file of distractors (default: the data's own)")
    refs: Path | None = flag(None, "the biasing benchmark's references")
    hyps: Path | None = flag(None, "a system's transcripts of them")


def score(argv: Sequence[str]) -> None:
    """Print error rates in percent with their counts: of a model, or of any system's output."""
    flags = common.parse(common.model_parser(score, nargs="?"), argv, Scoring)
    if flags.refs and flags.hyps and not flags.model:
        common.print_scores(wer.report(wer.count_files(flags.refs, flags.hyps)))
    elif flags.model and flags.data and not (flags.refs or flags.hyps):
        common.print_scores(_score_model(flags))
    else:
        raise UserError("give a MODEL with --data, or --refs with --hyps")


def _score_model(flags: Scoring) -> dict[str, Any]:
    transcriber = flags.transcriber(uses_lists=flags.list_size > 0)
    prompter = transcriber.prompter
    notes = transcriber.notes
    skipped = Skipped()
    heard: Iterable[Utterance]
    if is_prepared(flags.data):
        folder = Recordings(flags.data)
        if corpus.shared_audio([notes, folder.notes])["audio_tokens"] > notes["audio_tokens"]:
            raise UserError(f"{flags.data} has audio tokens that the model lacks")
        heard = map(folder.__getitem__, folder.numbers("val"))
    else:
        sources = to_score([flags.data], flags.reading, skipped)
        heard = flags.hear(sources, notes, skipped, is_scored=True)
    utterances = list(transcriber.usable(heard, skipped))
    skipped.report()
    del skipped.counts[manifests.BAD_LABELS]  # their words are scored
    if not utterances:
        raise UserError(f"{flags.data} has no utterance that can be scored")

    if not prompter.common:  # a model from elsewhere does not say which words are rare
        prompter.common = set(rare_and_common(utterances, flags.rare_words)[1])
    own_rare = sorted({word for u in utterances for word in prompter.rare_words(u)})
    prompter.distractors = read_words(flags.rare_words) if flags.rare_words else own_rare
    if flags.list_size and not prompter.distractors:
        warn(f"no word of {flags.data} is rare, so the lists are empty; see --rare-words")
    counts = transcriber.measure(prompter.with_lists(utterances, flags.list_size))
    counts.update(utterances=len(utterances), skipped=skipped.counts.total())
    found = wer.report(counts)
    if transcriber.ctc:  # the baseline: what the encoder's own head makes of the recordings
        baseline = wer.rates(transcriber.word_errors(utterances, [u.letters for u in utterances]))
        found |= {f"ctc_{name}": baseline[name] for name in ("wer", "u_wer", "b_wer")}
    return found


def demo(argv: Sequence[str]) -> None:
    """Prepare, train, generate and score on sentences that espeak-ng speaks."""
    parser = common.demo_parser(demo, "runs/speech-demo")
    parser.add_argument("--names", type=Path, metavar="FILE", help="real names, from a CoNLL file")
    args, flags = parser.parse_known_args(argv)
    spoken = args.out / "spoken"
    data = args.out / "data"
    run = args.out / "run"
    names = voices.labelled_names(args.names) if args.names else voices.made_up_names()
    voices.speak_corpus(spoken, names, sentences=15_000)
    show = partial(common.demonstrate, "speech")
    show(prepare, spoken / "train.jsonl", "--out", data, "--per-second", 25)
    show(train, "--data", data, "--out", run, *flags)
    show(generate, run, *sorted(spoken.glob("test-*.wav"))[:3], "--entities")
    for bias in [], ["--list-size", 25, "--no-favour"], ["--list-size", 25]:
        show(score, run, "--data", spoken / "test.jsonl", *bias)


def main(argv: Sequence[str] | None = None) -> None:
    common.run_verb(__doc__, argv, demo, prepare, train, generate, score)


if __name__ == "__main__":
    run_command(main)
