"""Turn an embedding back into its molecule.

An example is a molecule's SMILES, with its embedding as the condition. That is all the core needs:
this recipe adds only the chemistry that tells whether a generated molecule is the right one.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np

import plan
import train as loop
from config import Parser, Presets, given_flags
from core import scores
from core.console import Skipped, say, warn
from core.vocabulary import load_tokenizer
from data import Example, Listed, Notes, shuffled
from devices import Machine
from errors import UserError, need, run_command
from ingest.rows import as_condition, load_array
from ingest.store import Corpus
from model import GPT
from recipes import common
from recipes.molecules import chemistry
from recipes.molecules.chemistry import Embedder
from recipes.molecules.corpus import Options, own_vectors, prepare_molecules, read_molecules
from recipes.molecules.decoding import SCORES, decode, judge, search
from tokenizer import Tokenizer

PRESETS: Presets = {
    "cpu": dict(
        n_layer=4, n_head=4, n_embd=128, context=64, slots=8,
        batch_size=256, lr=0.01, tokens_per_parameter=2.5,
    ),
    "full": dict(n_layer=6, n_head=8, n_embd=768, context=256, slots=8, batch_size=1536),
}  # fmt: skip
TRAINING_SAMPLE = 200  # molecules scored at each validation


class MoleculeNotes(Notes, total=False):
    trained_on: dict[str, str]  # by a folder's fingerprint: "all" of it, or its training "part"


def _unpack(examples: Sequence[Example], tokenizer: Tokenizer) -> tuple[list[str], list[Any]]:
    molecules = [tokenizer.decode(example.ids[1:-1]).strip() for example in examples]
    return molecules, [example.condition for example in examples]


def prepare(argv: Sequence[str]) -> None:
    """Canonicalise, deduplicate, embed and tokenize molecules."""
    args = common.prepare_parser(prepare.__doc__, ".smi, CSV or TSV", Options).parse_args(argv)
    files, options = list(map(Path, args.sources)), Options(**given_flags(args, Options))
    prepare_molecules(files, args.out, options)
    say(f"prepared {args.out}; what was left out is listed there in skipped.tsv")


def train(argv: Sequence[str]) -> None:
    """Train on a prepared folder. `--best exact` picks the checkpoint by exact matches."""
    settings = common.parse_training(train.__doc__, argv, PRESETS, "molecules")
    chemistry.rdkit()
    data = plan.load_data(settings)
    corpora = [Corpus.open(Path(folder), data.tokenizer) for folder in settings.data]
    trained_on = {c.fingerprint: "all" if settings.val else "part" for c in corpora}
    cast(MoleculeNotes, data.notes)["trained_on"] = trained_on
    whole = (example for example in shuffled(data.val) if example.ids[-1] == data.tokenizer.end)
    examples = list(islice(whole, TRAINING_SAMPLE))
    if not examples:
        raise UserError("no held-out molecule fits in the context; raise --context")

    def evaluate(model: GPT, machine: Machine) -> dict[str, float]:
        wanted, embeddings = _unpack(examples[machine.rank :: machine.world], data.tokenizer)
        return common.pooled(
            machine, judge(decode(model, data.tokenizer, embeddings), wanted), len(wanted)
        )

    loop.train(settings, data, loop.Evaluation(SCORES, evaluate))


class _Decoder:
    """The model, the encoder and the search that the flags of `generate` and `score` ask for."""

    @staticmethod
    def parser(description: str | None) -> Parser:
        parser = common.model_parser(description)
        add = parser.add_argument
        add("--search", type=int, default=1, metavar="N", help="keep the nearest of N candidates")
        add("--seed", type=int, default=0, help="picks the neighbours, or the sample to score")
        add("--encoder", help="morgan or a Hub id (default: the one that the checkpoint names)")
        add("--column", default="", help="a file's column of SMILES")
        add("--encoding", default="utf-8", help="a file's encoding")
        return parser

    def __init__(self, args: Any) -> None:
        if args.search < 1:
            raise UserError("--search must be at least 1")
        args.seed %= 2**32  # numpy takes no negative one
        self.args = args
        loaded, self.machine = common.load_model(args)
        self.model, self.tokenizer = loaded.model, loaded.tokenizer
        self.notes = cast(MoleculeNotes, loaded.notes)
        other_recipe = self.notes.get("recipe", "molecules") != "molecules"
        if other_recipe or not self.model.config.condition_width:
            raise UserError(f"{args.model} is not a model that decodes molecules")

    @cached_property
    def embed(self) -> Embedder:
        if not (name := self.args.encoder or self.notes.get("encoder")):
            raise UserError(
                f"{self.args.model} does not say what made its embeddings; give --encoder"
            )
        return Embedder(name, self.machine.device)

    def read(
        self, path: Path, vectors: str = "", limit: int = 0
    ) -> tuple[list[str], list[np.ndarray]]:
        """A file's molecules, with the user's own embeddings or else with the encoder's."""
        options = Options(
            vectors=vectors, column=self.args.column, encoding=self.args.encoding, limit=limit
        )
        molecules, n_rows = read_molecules([path], options, Skipped(), self.args.seed)
        if not vectors:
            return list(molecules), self.embed(list(molecules))
        rows = own_vectors(n_rows, options)
        return list(molecules), [
            as_condition(rows[n], f"{vectors} row {n + 1}") for n in molecules.values()
        ]

    def read_prepared(self, folder: Path, limit: int) -> tuple[list[str], list[np.ndarray]]:
        """The molecules of a prepared folder that the model was not trained on."""
        if common.prepared_notes(folder, "molecules")["encoder"] != self.notes.get("encoder"):
            warn(f"{folder} was embedded by another encoder than the model's")
        tokenizer = load_tokenizer(folder)
        corpus = Corpus.open(folder, tokenizer)
        trained_on = self.notes.get("trained_on", {}).get(corpus.fingerprint)
        if trained_on == "all":
            warn(f"the model was trained on all of {folder}, so these scores flatter it")
        rows = (corpus.split()[1] if trained_on == "part" else corpus).rows
        return _unpack(list(islice(shuffled(rows, self.args.seed), limit or None)), tokenizer)

    def best(self, embeddings: Sequence[np.ndarray]) -> list[str]:
        width = embeddings[0].shape[1] if embeddings else 0
        wanted = self.model.config.condition_width
        if width != wanted:
            raise UserError(
                f"the embeddings have width {width}, and the model takes width {wanted}"
            )
        if self.args.search == 1:
            return decode(self.model, self.tokenizer, embeddings)
        return search(self.model, self.tokenizer, embeddings, self.embed, self.args.search)


def generate(argv: Sequence[str]) -> None:
    """Print a molecule for each embedding: its input, the SMILES, and whether that is valid."""
    parser = _Decoder.parser(generate.__doc__)
    add = parser.add_argument
    one_of = parser.add_mutually_exclusive_group(required=True).add_argument
    one_of("--smiles", nargs="+", help="molecules to embed and decode again")
    one_of("--file", type=Path, help="a .smi, CSV or TSV file of them")
    one_of("--vectors", type=Path, metavar="FILE.npy", help="embeddings, one to a row")
    add("--interpolate", type=int, default=0, metavar="N", help="N points between two inputs")
    add("--neighbours", type=int, default=0, metavar="N", help="also sample N molecules near each")
    add("--temperature", type=float, default=1.2, help="how far neighbours stray (default: 1.2)")
    add("--picture", type=Path, metavar="FILE.png", help="draw the first 100 results")
    args = parser.parse_args(argv)
    if min(args.interpolate, args.neighbours) < 0:
        raise UserError("--interpolate and --neighbours cannot be negative")
    decoder = _Decoder(args)

    if args.vectors:
        rows = np.atleast_2d(load_array(args.vectors))
        labels = [f"row {n + 1}" for n in range(len(rows))]
        embeddings = [
            as_condition(row, f"{args.vectors} row {n + 1}") for n, row in enumerate(rows)
        ]
    elif args.file:
        labels, embeddings = decoder.read(args.file)
    else:
        labels = [chemistry.canonical(text) or "" for text in args.smiles]
        if "" in labels:
            raise UserError(f"--smiles {args.smiles[labels.index('')]!r} is not a valid molecule")
        embeddings = decoder.embed(labels)
    if args.interpolate:
        if len(embeddings) != 2:
            raise UserError("--interpolate needs exactly two molecules or vectors")
        shares = np.linspace(0, 1, args.interpolate + 2)
        embeddings = [(1 - share) * embeddings[0] + share * embeddings[1] for share in shares]
        labels = [labels[0], *(f"{share:.0%} of the way" for share in shares[1:-1]), labels[1]]

    best = decoder.best(embeddings)
    repeated = [embedding for embedding in embeddings for _ in range(args.neighbours)]
    near = iter(decode(decoder.model, decoder.tokenizer, repeated, args.temperature, args.seed))
    results = []
    for label, text in zip(labels, best, strict=True):
        results += [(label, text), *((f"near {label}", t) for t in islice(near, args.neighbours))]
    for label, text in results:
        molecule = chemistry.canonical(text)
        print(label, molecule or repr(text), "valid" if molecule else "invalid", sep="\t")
    if args.picture:
        legends, texts = zip(*results[:100], strict=True)
        chemistry.draw(texts, legends, min(len(texts), 5), args.picture)


def score(argv: Sequence[str]) -> None:
    """Embed molecules, decode them again, and print how close the results come."""
    parser = _Decoder.parser(score.__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a SMILES file, or a prepared folder")
    add("--limit", type=int, default=1000, metavar="N", help="molecules (default: 1000; 0: all)")
    add("--vectors", default="", metavar="FILE.npy", help="your own embeddings of the file's rows")
    args = parser.parse_args(argv)
    if args.limit < 0 or (args.vectors and args.data.is_dir()):
        raise UserError("--limit cannot be negative, and --vectors goes with a file of SMILES")
    decoder = _Decoder(args)
    model, tokenizer, machine = decoder.model, decoder.tokenizer, decoder.machine
    if args.data.is_dir():
        wanted, embeddings = decoder.read_prepared(args.data, args.limit)
    else:
        wanted, embeddings = decoder.read(args.data, args.vectors, args.limit)

    found = common.pooled(machine, judge(decoder.best(embeddings), wanted), len(wanted))
    examples = []
    for smiles, embedding in zip(wanted, embeddings, strict=True):
        ids = [tokenizer.start, *tokenizer.encode(smiles), tokenizer.end]
        examples.append(Example.of(ids[: model.config.context + 1], condition=embedding))
    sums = scores.block_sums(model, tokenizer, Listed(examples), machine, micro_batch=64)
    found["token_accuracy"] = scores.means(sums)["top1"]
    common.print_scores({"molecules": len(wanted), **found})


def demo(argv: Sequence[str]) -> None:
    """Prepare, train, generate and score on the 5,000 molecules that come with RDKit."""
    args, flags = common.demo_parser(demo.__doc__, "molecules").parse_known_args(argv)
    file = Path(need("rdkit.RDConfig", "molecules").RDDataDir) / "NCI" / "first_5K.smi"
    data, run, show = args.out / "data", args.out / "run", partial(common.demonstrate, "molecules")
    show(prepare, file, "--out", data)
    length = ["--steps", "800", "--batch-size", "64", "--eval-every", "200", "--best", "tanimoto"]
    show(train, "--data", data, "--out", run, *length, *flags)
    aspirin, paracetamol = "CC(=O)Oc1ccccc1C(=O)O", "CC(=O)Nc1ccc(O)cc1"
    between = ["--smiles", aspirin, paracetamol, "--interpolate", "3", "--search", "16"]
    show(generate, run, *between, "--picture", args.out / "molecules.png")
    show(score, run, "--data", data, "--limit", "200", "--search", "8")


def main(argv: Sequence[str] | None = None) -> None:
    common.run_verb(__doc__, argv, demo, prepare, train, generate, score)


if __name__ == "__main__":
    run_command(main)
