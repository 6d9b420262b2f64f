"""Word errors, biased words and entities."""

import json
import random
import unicodedata
from collections import Counter

import pytest

from errors import UserError
from recipes.speech import __main__ as speech
from recipes.speech import wer
from recipes.speech.tokens import entities_in, mark


def pooled(pairs, rare=()):
    return wer.rates(sum((wer.count_errors(*pair, rare) for pair in pairs), Counter()))


def test_errors_are_pooled_over_the_corpus():
    pairs = [("a", "x"), ("b c d e", "b c d e")]
    assert pooled(pairs)["wer"] == 20 and pooled([*pairs, ("", "y z")])["wer"] == 60


def test_wer_and_cer_equal_jiwers():
    jiwer, rng = pytest.importorskip("jiwer"), random.Random(0)
    texts = [
        " ".join(rng.choices(["a", "bb", "ab", "é", "c"], k=rng.randint(1, 12))) for _ in range(400)
    ]
    found = pooled(zip(texts[::2], texts[1::2], strict=True))
    assert found["wer"] == pytest.approx(100 * jiwer.wer(texts[::2], texts[1::2]))
    assert found["cer"] == pytest.approx(100 * jiwer.cer(texts[::2], texts[1::2]))


def test_normalising_keeps_marks_and_apostrophes():
    assert wer.normalise("किताब") == "किताब"
    assert wer.normalise(unicodedata.normalize("NFD", "Café")) == "café"
    assert wer.normalise(" Don’t — well-known, <|U.S.|>\n") == "don't well known us"


def test_the_benchmarks_files_alignment_and_biased_words(tmp_path, capsys):
    (tmp_path / "refs.tsv").write_text(
        '1\tsee ada go\t["ada"]\t["ada", "bo"]\n2\tada x\t["ada"]\n3\thi\t[]\n'
    )
    (tmp_path / "hyps.tsv").write_bytes(b"\xef\xbb\xbf3\r\n2\ty\r\n1\tsee ada ada bo go\r\n")
    words = ["--refs", str(tmp_path / "refs.tsv"), "--hyps", str(tmp_path / "hyps.tsv")]
    speech.score(words)
    found = json.loads(capsys.readouterr().out)
    # In 2 the tie goes to the diagonal: x becomes y, and it is ada that is deleted.
    assert [
        found[f"b_{edit}"] for edit in ("words", "substitutions", "insertions", "deletions")
    ] == [2, 0, 1, 1]
    assert [
        found[f"u_{edit}"] for edit in ("words", "substitutions", "insertions", "deletions")
    ] == [4, 1, 1, 1]
    assert (found["b_wer"], found["u_wer"]) == (100, 75)
    (tmp_path / "hyps.tsv").write_text("1\tsee\n")
    with pytest.raises(UserError, match="2 ids are in only one"):
        speech.score(words)


def test_entities_are_marked_on_whole_words_and_scored_with_their_type():
    entities = [("ada", "PER"), ("ada bank", "ORG")]
    marked = mark("adam met ada bank and ada", entities)
    assert marked == "adam met <|entity:ORG|>ada bank<|entity|> and <|entity:PER|>ada<|entity|>"
    assert (wer.normalise(marked), entities_in(marked)) == (
        "adam met ada bank and ada",
        entities[::-1],
    )
    twice = "a b c b b", [("a b c", "ORG"), ("b", "PER"), ("b", "LOC")]
    assert (wer.normalise(mark(*twice)), entities_in(mark(*twice))) == twice
    found = wer.rates(
        wer.count_entities(entities, [("ada", "PER"), ("ada bank", "LOC"), ("x", "PER")])
    )
    assert [found[f"entity_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx(
        [100 / 3, 50, 40]
    )


@pytest.mark.parametrize(
    "written, spoken",
    [
        ("She said 'come in', and ‘don’t go.’", "she said come in and don't go"),
        ("'Tis the boys' room", "'tis the boys' room"),
        ("Add 2.5 litres, or 1,000.", "add 2.5 litres or 1000"),
        ("Hello,world.Again", "hello world again"),
    ],
)
def test_punctuation_is_no_letter_and_a_decimal_point_is_no_punctuation(written, spoken):
    assert wer.normalise(written) == wer.normalise(spoken) == spoken
