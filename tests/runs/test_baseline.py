"""`evaluate` for a published model, against transformers' own loss."""

import math
from pathlib import Path

import pytest

from tests.train.fine_tuning.samples import load, publish

pytestmark = pytest.mark.slow
WORDS = "The node waits, and the job saves every step. Größe zählt."


def results(summary):
    assert summary["status"] == "done"
    return summary["stages"]["evaluate"]["outputs"]


@pytest.fixture
def words(tmp_path):
    (tmp_path / "words.txt").write_text(WORDS)
    return "--set", f"evaluate.text={tmp_path}/words.txt", "--json"


def plain_loss(model, start=0):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(model)(WORDS, return_tensors="pt").input_ids
    labels = ids.clone()
    labels[:, : start + 1] = -100
    return load(model)(ids, labels=labels).loss.item()


def test_a_model_of_the_hub(study, command, words):
    found = results(command("evaluate", "distilbert/distilgpt2", *words))
    assert found["loss"] == pytest.approx(plain_loss("distilbert/distilgpt2"), abs=1e-4)


def test_a_folder_whose_tokenizer_has_a_start_token(study, command, words, tmp_path):
    from tokenizers import Tokenizer, processors

    path = f"{publish(tmp_path / 'base', 'llama')}/tokenizer.json"
    tokenizer = Tokenizer.from_file(path)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 256)]
    )
    tokenizer.save(path)
    found = results(command("evaluate", tmp_path / "base", *words))
    assert found["loss"] == pytest.approx(plain_loss(tmp_path / "base", start=1), abs=1e-4)

    Path(path).unlink()
    assert "has no tokenizer" in command(
        "evaluate", tmp_path / "base", *words[:2], "--set", "retries=0", code=1
    )


def test_like_a_run_it_scores_that_runs_held_out_text(undisturbed, study, command, tmp_path):
    study.copy(undisturbed[0])
    own = command("evaluate", "gpt", "--json")
    folder = own["stages"]["convert"]["outputs"]["model_dir"]
    again = results(command("evaluate", folder, "--like", "gpt", "--json"))
    assert (again["loss"], again["bits_per_byte"]) == (results(own)["loss"], results(own)["bits_per_byte"])

    # Each of its tokens is a byte.
    other = results(command("evaluate", publish(tmp_path / "base", "qwen3"), "--like", "gpt", "--json"))
    assert other["bits_per_byte"] == pytest.approx(other["loss"] / math.log(2), rel=0.02)
    assert other["bits_per_byte"] > 3 * results(own)["bits_per_byte"]

    name = next(study.workdir.glob("baseline-base-*")).name
    assert "only holds the scores" in command("resume", name, code=1)
    ours, theirs = command("compare", "gpt", name, "--json")["runs"]
    assert (ours["settings"], theirs["evaluation"]["loss"]) == ({}, other["loss"])


def test_what_cannot_be_scored_is_named(study, command, words, tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    assert "no Hugging Face folder" in command("evaluate", tmp_path / "absent", code=1)
    assert 'There is no run "gtp"' in command("evaluate", "gtp", code=1)
    base = publish(tmp_path / "base", "llama")
    assert "no use for data.source" in command("evaluate", base, "--set", "data.source=x.jsonl", code=1)
    assert "nothing to score it on" in command("evaluate", base, code=1)
    assert not list(study.workdir.glob("baseline-*"))
    BertForMaskedLM(BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=262)).save_pretrained(base)
    assert "only a causal model" in command("evaluate", base, *words[:2], code=1)
