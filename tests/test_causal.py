"""Scoring models that are not ours, against a plain `transformers` loop."""

import copy
import json
import math
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import prose, run_training, write, write_rows

import eval_revisions
from hf import causal
from scoring.results import Results

pytest_plugins = ["hub"]
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
TEXTS = [f"{prose(40, n)} ﬁn café 中 x" for n in range(3)]
SHAPE = dict(
    vocab_size=300, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
    num_attention_heads=2, num_key_value_heads=2, max_position_embeddings=16, initializer_range=1.0,
)  # fmt: skip


@pytest.fixture(scope="module")
def tokenizer():
    """As SentencePiece's: it normalises, puts a space first, and does not know every letter."""
    backend = tokenizers.SentencePieceBPETokenizer()
    special = ["<unk>", "<s>", "</s>"]
    backend.train_from_iterator([prose(300)], 60, special_tokens=special, show_progress=False)
    names = dict(zip(["unk_token", "bos_token", "eos_token"], special, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, **names)


def saved(folder, kind="llama", seed=0, **more):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | more)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


@pytest.fixture
def evaluate(tmp_path):
    texts = write(tmp_path / "texts", {f"{n}.txt": text for n, text in enumerate(TEXTS)})

    def evaluate(*words, data=texts):
        out = tmp_path / "results.json"
        out.unlink(missing_ok=True)
        eval_revisions.main(list(map(str, [*words, "--data", data, "--out", out])))
        return {model: curve for model, _, curve in Results(out).curves()}

    return evaluate


def plain_losses(model, tokenizer):
    ids = [id for text in TEXTS for id in [1, *tokenizer.encode(text, add_special_tokens=False), 2]]
    windows = [torch.tensor(ids[start : start + 17]) for start in range(0, len(ids) - 1, 16)]
    losses = [F.cross_entropy(model(w[None, :-1])[0][0], w[1:], reduction="none") for w in windows]
    return torch.cat(losses).detach()


@pytest.mark.parametrize(
    "kind, more",
    [("llama", {}), ("gpt_neox", {}), ("gemma2", dict(final_logit_softcapping=3.0, head_dim=8))],
)
def test_losses_are_transformers_and_bytes_are_the_texts(kind, more, tokenizer, evaluate, tmp_path):
    model = saved(tmp_path / "model", kind, **more)
    tokenizer.save_pretrained(tmp_path / "model")
    [curve] = evaluate(tmp_path / "model").values()
    losses, n_bytes = plain_losses(model, tokenizer), len("".join(TEXTS).encode())
    assert curve["main"]["loss"] == pytest.approx(losses.mean().item(), abs=1e-4)
    assert (curve["main"]["tokens"], curve["main"]["bytes"]) == (len(losses), n_bytes)
    assert curve["main"]["bits_per_byte"] == pytest.approx(losses.sum() / math.log(2) / n_bytes)


def test_another_architecture_is_not_called_an_edit(tokenizer, evaluate, tmp_path, capsys):
    saved(tmp_path / "model", "gpt_neox")
    tokenizer.save_pretrained(tmp_path / "model")
    evaluate(tmp_path / "model")
    assert "edited" not in capsys.readouterr().err


def test_a_completion_gets_no_space_that_it_does_not_have(tokenizer, evaluate, tmp_path):
    saved(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    rows = write_rows(tmp_path / "a.jsonl", [{"prompt": "the", "completion": "中"}])
    [curve] = evaluate(tmp_path / "model", "--no-end-token", data=rows).values()
    assert (curve["main"]["tokens"], curve["main"]["bytes"]) == (1, 3)


def test_logits_come_in_chunks(tokenizer, evaluate, tmp_path):
    saved(tmp_path / "model", vocab_size=5000, max_position_embeddings=2048)
    tokenizer.save_pretrained(tmp_path / "model")
    text, rows = write(tmp_path, {"long.txt": prose(2000)}) / "long.txt", []

    def note(layer, inputs, output):
        if isinstance(layer, torch.nn.Linear) and layer.out_features == 5000:
            rows.append(output[..., 0].numel())

    with torch.nn.modules.module.register_module_forward_hook(note):
        [curve] = evaluate(tmp_path / "model", data=text).values()
    assert curve["main"]["tokens"] > 2000 and max(rows) == 512


def test_a_trainers_folder_is_a_run(tokenizer, evaluate, tmp_path, capsys):
    out = tmp_path / "out"
    models = {str(step): saved(out / f"checkpoint-{step}", seed=step) for step in (5, 10, 15)}
    with pytest.raises(SystemExit):
        evaluate(out)
    assert "give --tokenizer" in capsys.readouterr().err
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    curves = evaluate(*sorted(out.iterdir()), "--tokenizer", tmp_path / "tokenizer")
    assert list(curves) == [str(out)] and list(curves[str(out)]) == ["5", "10", "15"]
    for step, record in curves[str(out)].items():
        assert record["loss"] == pytest.approx(plain_losses(models[step], tokenizer).mean())

    tokenizer.save_pretrained(out)
    for seed, more in (15, []), (16, ["main"]):  # save_model(), of the last step or of a later one
        saved(out, seed=seed)
        assert list(evaluate(out)[str(out)]) == ["5", "10", "15", *more]


@pytest.fixture
def code_cache(tmp_path, monkeypatch):
    """A folder for remote code, which no other test's imports lead to or from."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "c"))
    monkeypatch.syspath_prepend(tmp_path / "c")
    forget()
    yield
    forget()


REMOTE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel

class Config(PretrainedConfig):
    model_type = "bigram"

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(300, 300)
        self.post_init()

    def forward(self, ids):
        return self.table(ids), None
"""


def test_remote_code_runs_only_when_trusted(tokenizer, evaluate, tmp_path, capsys, code_cache):
    classes = {"AutoConfig": "bigram.Config", "AutoModelForCausalLM": "bigram.Model"}
    config = dict(model_type="bigram", auto_map=classes, vocab_size=300, block_size=16)
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()" + REMOTE
    folder = write(tmp_path / "model", {"config.json": json.dumps(config), "bigram.py": code})
    table = torch.randn(300, 300)
    torch.save({"table.weight": table}, folder / "pytorch_model.bin")
    tokenizer.save_pretrained(folder)
    with pytest.raises(SystemExit):
        evaluate(folder)
    assert "--trust-remote-code" in capsys.readouterr().err and not (tmp_path / "ran").exists()
    [curve] = evaluate(folder, "--trust-remote-code").values()
    expected = plain_losses(lambda ids: [table[ids]], tokenizer).mean()
    assert curve["main"]["loss"] == pytest.approx(expected)


def test_remote_code_of_a_tag_runs(hub, tokenizer, evaluate, tmp_path, code_cache):
    classes = {"AutoConfig": "bigram.Config", "AutoModelForCausalLM": "bigram.Model"}
    config = dict(model_type="bigram", auto_map=classes, vocab_size=300, block_size=16)
    folder = write(tmp_path / "model", {"config.json": json.dumps(config), "bigram.py": REMOTE})
    tokenizer.save_pretrained(folder)
    tables = {ref: torch.randn(300, 300) for ref in ("5", "main")}
    for ref, table in tables.items():
        torch.save({"table.weight": table}, folder / "pytorch_model.bin")
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        broken = {"bigram.py": b"raise RuntimeError"} if ref == "main" else {}
        hub.commit("owner/model", files | broken, ref)
    [curve] = evaluate("owner/model@5", "--trust-remote-code").values()
    expected = plain_losses(lambda ids: [tables["5"][ids]], tokenizer).mean()
    assert curve["5"]["loss"] == pytest.approx(expected)


def test_every_window_opens_with_a_start_token_that_is_no_target(tokenizer, evaluate, tmp_path):
    model, adding = saved(tmp_path / "model"), copy.deepcopy(tokenizer)
    template = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    adding.backend_tokenizer.post_processor = template
    adding.save_pretrained(tmp_path / "model")
    [curve] = evaluate(tmp_path / "model").values()

    ids = [id for text in TEXTS for id in [*adding.encode(text), 2]]
    losses = []
    for start in range(0, len(ids) - 1, 15):
        window = torch.tensor([1] * (ids[start] != 1) + ids[start : start + 16])
        each = F.cross_entropy(model(window[None, :-1])[0][0], window[1:], reduction="none")
        losses += each[int(ids[start] != 1) :][window[1 + (ids[start] != 1) :] != 1].tolist()
    assert curve["main"]["tokens"] == len(losses) == len(ids) - len(TEXTS)
    assert curve["main"]["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)


def test_a_long_context_is_used_only_when_asked_for(tokenizer, evaluate, tmp_path):
    saved(tmp_path / "model", max_position_embeddings=32768)
    tokenizer.save_pretrained(tmp_path / "model")
    for words, context in ([], 2048), (["--context", 4096], 4096):
        [curve] = evaluate(tmp_path / "model", *words).values()
        assert curve["main"]["context"] == context


def test_a_wordpiece_tokenizer_is_scored_between_cls_and_sep(evaluate, tmp_path):
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"山下的集市"]
    model = saved(tmp_path / "model", "gpt2")
    described = json.dumps({"tokenizer_class": "BertTokenizer"})
    write(tmp_path / "model", {"vocab.txt": "\n".join(names), "tokenizer_config.json": described})
    text = write(tmp_path, {"a.txt": "山下的集市"}) / "a.txt"
    [curve] = evaluate(tmp_path / "model", data=text).values()
    ids = torch.tensor([[2, 5, 6, 7, 8, 9, 3]])
    assert curve["main"]["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)


def test_another_model_is_scored_on_a_runs_held_out_text(tokenizer, corpus, tmp_path):
    saved(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    run = run_training(corpus, tmp_path / "run", tokenizer="bpe:280")
    eval_revisions.main([str(run), str(tmp_path / "model")])
    ours, theirs = Results(Path("results.json")).stored
    assert ours["bytes"] == theirs["bytes"] and ours["tokens"] != theirs["tokens"]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="looks at Linux's list")
def test_no_file_of_a_revision_is_mapped_when_it_is_deleted(hub, tokenizer, evaluate, tmp_path):
    """Windows cannot delete such a file."""
    saved(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    hub.commit("owner/model", {p.name: p.read_bytes() for p in (tmp_path / "model").iterdir()}, "5")
    model = causal.load("owner/model@5", tmp_path / "revision", trust=False)
    assert model and str(tmp_path / "revision") not in Path("/proc/self/maps").read_text()


TURNS = "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s> {% endfor %}"
TURNS += "{% if add_generation_prompt %}<s>assistant{% endif %}"


@pytest.mark.parametrize("how", ["whole", "sampled", "held out"])
def test_conversations_are_scored_in_the_models_own_template(how, tokenizer, tmp_path):
    model = saved(tmp_path / "model", max_position_embeddings=128)
    own = copy.deepcopy(tokenizer)
    own.chat_template = TURNS
    own.save_pretrained(tmp_path / "model")
    said = [("user", "the dog"), ("assistant", "sat"), ("user", "on"), ("assistant", "a cat")]
    turns = [{"role": role, "content": content} for role, content in said]
    data = write_rows(tmp_path / "a.jsonl", [{"messages": turns}] * 9)
    if how == "held out":
        other = write_rows(tmp_path / "b.jsonl", [{"instruction": "x", "output": "y"}])
        data = f"{run_training(other, tmp_path / 'run', val=[str(data)], context=64)}#val"
    more = ["--max-tokens", "40"] * (how == "sampled")
    eval_revisions.main([str(tmp_path / "model"), "--data", str(data), *more])

    ids = torch.tensor(own.apply_chat_template(turns)["input_ids"])
    labels = torch.full_like(ids, -100)
    for n in 1, 3:
        start = len(own.apply_chat_template(turns[:n], add_generation_prompt=True)["input_ids"])
        stop = ids.tolist().index(own.eos_token_id, start) + 1
        labels[start:stop] = ids[start:stop]
    [record] = Results(Path("results.json")).stored
    assert record["loss"] == pytest.approx(model(ids[None], labels=labels[None]).loss.item(), 1e-4)


def test_a_lora_adapter_is_scored_with_peft(tokenizer, evaluate, tmp_path, monkeypatch, capsys):
    peft = pytest.importorskip("peft")
    saved(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    before = plain_losses(base, tokenizer).mean()
    tuned = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    [curve] = evaluate(tmp_path / "adapter").values()
    assert before != pytest.approx(curve["main"]["loss"], abs=1e-3)
    assert plain_losses(tuned, tokenizer).mean() == pytest.approx(curve["main"]["loss"], abs=1e-4)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(SystemExit):
        evaluate(tmp_path / "adapter")
    assert "needs peft" in capsys.readouterr().err


def test_a_masked_model_is_refused_and_its_decoder_scored(tokenizer, evaluate, tmp_path, capsys):
    for name, is_decoder in ("masked", False), ("decoder", True):
        more = dict(is_decoder=is_decoder, max_position_embeddings=17, pad_token_id=0)
        model = saved(tmp_path / name, "roberta", **more)
        tokenizer.save_pretrained(tmp_path / name)
    with pytest.raises(SystemExit):
        evaluate(tmp_path / "masked")
    assert "sees the tokens that it must predict" in capsys.readouterr().err
    [curve] = evaluate(tmp_path / "decoder").values()
    assert plain_losses(model, tokenizer).mean() == pytest.approx(curve["main"]["loss"], abs=1e-4)
