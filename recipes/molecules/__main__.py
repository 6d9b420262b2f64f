"""Turn an embedding back into its molecule.

An example is a molecule's SMILES, with its embedding as the condition. That is all the core needs:
this recipe adds only the chemistry that tells whether a generated molecule is the right one.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import plan
import train as loop
from checkpoint import Checkpoint
from config import Presets, make_settings
from data import Dataset, Example, Joined, Listed, shuffled
from devices import Machine
from errors import UserError, need, run_command
from formats.run_files import run_around
from formats.store import Corpus
from formats.vocabulary import load_tokenizer
from ingest.dividing import to_score
from ingest.reading import open_splits, parts_of
from ingest.rows import as_condition
from ingest.sources import is_prepared
from ingest.survey import find
from model import GPT
from recipes import common
from recipes.molecules import chemistry, corpus
from recipes.molecules.chemistry import SCORES, decode, judge, search, text_of
from support.console import Skipped, say, warn
from support.flags import flag
from tokenizer import Tokenizer
from training.validation import scoring_batcher, validate

PRESETS: Presets = {
    "cpu": dict(
        n_layer=4, n_head=4, n_embd=128, context=64, slots=8,
        batch_size=256, lr=0.01, tokens_per_parameter=2.5, out="runs/molecules",
    ),
    "full": dict(
        n_layer=6, n_head=8, n_embd=768, context=256, slots=8, batch_size=1536, out="runs/molecules"
    ),
}  # fmt: skip
TRAINING_SAMPLE = 200  # molecules scored at each validation


def prepare(argv: Sequence[str]) -> None:
    """Canonicalise, deduplicate, embed and tokenize molecules, or copy their ids and embeddings."""
    parser = common.prepare_parser(prepare, "tables, lists of SMILES, SDF, or `datasets` shards")
    corpus.prepare_molecules(common.parse(parser, argv, corpus.Options))


def _unpack(examples: Sequence[Example], tokenizer: Tokenizer) -> tuple[list[str], list[Any]]:
    molecules = [text_of(example.ids[1:-1].tolist(), tokenizer) for example in examples]
    return molecules, [example.condition for example in examples]


def train(argv: Sequence[str]) -> None:
    """Train on a prepared folder, or on shards of ids and embeddings. `--best exact` picks the
    checkpoint by exact matches."""
    settings = plan.read_settings(train.__doc__, argv, PRESETS)
    loop.join_ranks(settings)  # a wrong --device fails here, before any long work
    chemistry.rdkit()  # if it is missing, say so now
    settings = corpus.with_prepared(settings)
    for folder in settings.data + settings.val:
        common.prepared_notes(folder, "molecules")
    data = plan.load_data(settings)
    whole = (example for example in shuffled(data.val) if example.ids[-1] == data.tokenizer.end)
    if not (sample := list(islice(whole, TRAINING_SAMPLE))):
        raise UserError("no held-out molecule fits in the context; raise --context")

    def judged(model: GPT, examples: Sequence[Example]) -> common.Judged:
        wanted, embeddings = _unpack(examples, data.tokenizer)
        return list(map(judge, decode(model, data.tokenizer, embeddings), wanted))

    loop.train(settings, data, common.evaluation(SCORES, sample, judged))


@dataclass(frozen=True)
class Decoding(corpus.Files, common.Using):
    search: int = flag(1, "keep the nearest of N candidates", least=1)
    seed: int = flag(0, "picks the neighbours, or the sample to score")
    encoder: str = flag("", "morgan or a Hub id (default: the one that the checkpoint names)")


def _load(flags: Decoding) -> tuple[Checkpoint, chemistry.Embed]:
    loaded = flags.load()
    other_recipe = loaded.notes.get("recipe", "molecules") != "molecules"
    if other_recipe or not loaded.model.config.condition_width:
        raise UserError(f"{flags.model} is not a model that decodes molecules")
    encoder = flags.encoder or loaded.notes.get("encoder", chemistry.USER_VECTORS)
    return loaded, partial(chemistry.embed, encoder, flags.device)


@dataclass(frozen=True)
class Generating(Decoding):
    smiles: tuple[str, ...] = flag((), "molecules to embed and decode again")
    file: Path | None = flag(None, "a file of them")
    interpolate: int = flag(0, "also decode N points between two inputs")
    neighbours: int = flag(0, "also sample N molecules near each")
    temperature: float = flag(1.2, "how far neighbours stray")
    picture: Path | None = flag(None, "draw the first 100 results, in this .png file")


def generate(argv: Sequence[str]) -> None:
    """Print a molecule for each embedding: its input, the SMILES, and whether that is valid."""
    flags = common.parse(common.model_parser(generate), argv, Generating)
    if sum(map(bool, [flags.smiles, flags.file, flags.vectors])) != 1:
        raise UserError("give one of --smiles, --file and --vectors")
    loaded, embed = _load(flags)
    given: Iterable[np.ndarray]
    if flags.vectors:
        rows = corpus.own_vectors(flags)
        labels = [f"row {n + 1}" for n in range(len(rows))]
        given = map(as_condition, rows, labels)
    elif flags.file:
        source = find(str(flags.file), flags.reading, skipped := Skipped())
        labels, given = corpus.read_molecules(
            [source], flags, embed, skipped, tokenizer=loaded.tokenizer
        )
        skipped.report()
    else:
        labels = list(map(chemistry.canonical, flags.smiles))
        if "" in labels:
            raise UserError(f"--smiles {flags.smiles[labels.index('')]!r} is not a valid molecule")
        given = embed(labels)
    embeddings = list(given)
    if flags.interpolate:
        if len(embeddings) != 2:
            raise UserError("--interpolate needs exactly two molecules or vectors")
        shares = np.linspace(0, 1, flags.interpolate + 2)
        embeddings = [(1 - share) * embeddings[0] + share * embeddings[1] for share in shares]
        labels[1:1] = [f"{share:.0%} of the way" for share in shares[1:-1]]

    best = search(loaded.model, loaded.tokenizer, embeddings, embed, flags.search)
    repeated = [embedding for embedding in embeddings for _ in range(flags.neighbours)]
    near = iter(decode(loaded.model, loaded.tokenizer, repeated, flags.temperature, flags.seed))
    results = []
    for label, text in zip(labels, best, strict=True):
        results.append((label, text))
        results += [(f"near {label}", other) for other in islice(near, flags.neighbours)]
    for label, text in results:
        molecule = chemistry.canonical(text)
        print(label, molecule or repr(text), "valid" if molecule else "invalid", sep="\t")
    if flags.picture:
        chemistry.draw(results[:100], flags.picture)


@dataclass(frozen=True)
class Scoring(Decoding):
    data: Path = Path()
    limit: int = flag(1000, "how many molecules to score; 0 is all")


def score(argv: Sequence[str]) -> None:
    """Embed molecules, decode them again, and print how close the results come."""
    parser = common.model_parser(score)
    parser.add_argument("--data", type=Path, required=True, help="a file, or a prepared folder")
    flags = common.parse(parser, argv, Scoring)
    loaded, embed = _load(flags)
    model = loaded.model
    tokenizer = loaded.tokenizer
    wanted, embeddings = _unseen(flags, loaded, embed)

    judged = list(map(judge, search(model, tokenizer, embeddings, embed, flags.search), wanted))
    found = {name: common.mean([item[name] for item in judged]) for name in SCORES}
    examples = [
        Example.of(corpus.spell(smiles, tokenizer)[: model.config.context + 1], 1, embedding)
        for smiles, embedding in zip(wanted, embeddings, strict=True)
    ]
    machine = Machine(model.head.device)
    batcher = scoring_batcher(model, machine)
    found["token_accuracy"] = validate(model, tokenizer, Listed(examples), machine, batcher)["top1"]
    common.print_scores({"molecules": len(wanted), **found})


def _unseen(
    flags: Scoring, loaded: Checkpoint, embed: chemistry.Embed
) -> tuple[list[str], list[Any]]:
    """A sample of the molecules in --data that the model was not trained on. If --data is what
    the run was prepared from, those are the ones that the run held out."""
    tokenizer = loaded.tokenizer
    train: list[Corpus] = []
    with suppress(UserError):  # it may be no run, or its prepared folders may be gone
        settings = make_settings(out=str(run_around(flags.model)))
        train, val = open_splits(parts_of(settings), tokenizer)
    trained = {hashed for part in train if part.hashes for hashed in part.row_hashes().tolist()}
    if not trained:
        warn("cannot tell which molecules the model was trained on; any here flatter its scores")

    if is_prepared(str(flags.data)):
        if flags.vectors:
            raise UserError("--vectors goes with a file of SMILES; a prepared folder has its own")
        encoder = common.prepared_notes(str(flags.data), "molecules")["encoder"]
        if encoder != loaded.notes.get("encoder"):
            warn(f"{flags.data} was embedded by another encoder than the model's")
        own = load_tokenizer(flags.data)
        folder = Corpus.open(flags.data, own)
        is_new = np.array([hashed not in trained for hashed in folder.row_hashes().tolist()])
        rows = folder.rows.where(is_new) if trained else folder.split()[1].rows
        if is_new.any():
            return _sample(rows, flags, own)
    else:
        sources = to_score([str(flags.data)], flags.reading, skipped := Skipped())
        wanted, embeddings = corpus.read_molecules(
            sources, flags, embed, skipped, flags.limit, flags.seed, tokenizer, trained
        )
        if skipped.counts[corpus.TRAINED] <= len(wanted):
            skipped.report()
            return wanted, list(embeddings)
    say(f"the model was trained on most of {flags.data}; scoring what its run held out")
    return _sample(Joined([part.rows for part in val]), flags, tokenizer)


def _sample(rows: Dataset, flags: Scoring, tokenizer: Tokenizer) -> tuple[list[str], list[Any]]:
    return _unpack(list(islice(shuffled(rows, flags.seed), flags.limit or None)), tokenizer)


def demo(argv: Sequence[str]) -> None:
    """Prepare, train, generate and score on the 5,000 molecules that come with RDKit."""
    args, flags = common.demo_parser(demo, "runs/molecules-demo").parse_known_args(argv)
    file = Path(need("rdkit.RDConfig", "molecules").RDDataDir, "NCI/first_5K.smi")
    data = args.out / "data"
    run = args.out / "run"
    show = partial(common.demonstrate, "molecules")
    show(prepare, file, "--out", data)
    length = ["--steps", 800, "--batch-size", 64, "--eval-every", 200, "--best", "tanimoto"]
    show(train, "--data", data, "--out", run, *length, *flags)
    drugs = ["CC(=O)Oc1ccccc1C(=O)O", "CC(=O)Nc1ccc(O)cc1"]  # aspirin and paracetamol
    between = ["--smiles", *drugs, "--interpolate", 3, "--search", 16]
    show(generate, run, *between, "--picture", args.out / "molecules.png")
    show(score, run, "--data", data, "--limit", 200, "--search", 8)


def main(argv: Sequence[str] | None = None) -> None:
    common.run_verb(__doc__, argv, demo, prepare, train, generate, score)


if __name__ == "__main__":
    run_command(main)
