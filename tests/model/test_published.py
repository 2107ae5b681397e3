"""What a published model says of itself is true, and tells nothing of the cluster."""

import os
import sys
from pathlib import Path

import pytest

from jobs.contract.data import Corpus
from jobs.contract.model import ConvertedModel, ConvertJob, ExportJob
from jobs.contract.recipe import ModelShape, Recipe
from jobs.contract.train import Checkpoint, TrainedModel
from jobs.model.card import CARD, model_card

CORPUS = Corpus(
    fingerprint="",
    prefixes=["/fsx/a"],
    shard_tokens=[9000],
    documents=7,
    tokens=9000,
    tokenizer_dir="/fsx/t",
    vocab_size=1024,
    eod_id=0,
)
MODEL = ConvertedModel(
    path="/fsx/m", fingerprint="", step=30, model_type="a", dtype="float32", parameters=1, logit_error=0
)


def card_rows(shape=None, data=None, **checkpoint):
    recipe = Recipe(
        model=ModelShape(context=8, **shape or {}), global_batch_size=2, micro_batch_size=2, max_steps=50
    )
    checkpoint = Checkpoint(path="/fsx/c", id="", step=30, **checkpoint)
    trained = TrainedModel.at(checkpoint.model_copy(update={"step": 50}), recipe)
    card = model_card(
        ConvertJob(output="/fsx/m", checkpoint=checkpoint, trained=trained, corpus=CORPUS, data=data or {}),
        MODEL,
        has_tokenizer=True,
    )
    assert "fsx" not in card
    return dict(line[2:-2].split(" | ") for line in card.splitlines() if " | " in line[2:-2])


def test_the_vocabulary_is_the_tokenizers():
    rows = card_rows()
    assert (rows["vocabulary"], rows["model.vocab_size"], rows["tokens seen"]) == ("1,024", "1,024", "480")
    assert "first training loss" not in rows


def test_only_the_settings_that_made_the_model_are_listed():
    config = {"model_type": "qwen3", "vocab_size": 151936, "eos_token_id": 2, "_name_or_path": "/fsx/qwen"}
    rows = card_rows({"config": config})
    assert {name: value for name, value in rows.items() if name.startswith("model.")} == {
        "model.context": "8",
        "model.vocab_size": "1,024",
        "model.config.model_type": "qwen3",
    }
    assert "model.rotary_base" not in card_rows({"architecture": "gpt"})


def test_a_fork_counts_its_own_tokens_and_losses():
    rows = card_rows(first_step=28, first_loss=4, recent_losses=[4, 2])
    assert (rows["tokens seen since the fork"], rows["training loss, mean of the last 2 steps"]) == (
        "32",
        "3",
    )


@pytest.mark.parametrize(
    ("row", "given", "shown"),
    [
        (
            "source",
            "/fsx/web/, fsx/a.jsonl, https://example.org/b.zst",
            "web, a.jsonl, https://example.org/b.zst",
        ),
        ("source", "hf://datasets/owner/name", "hf://datasets/owner/name"),
        ("tokenizer", "~/fsx/tokenizer.json", "tokenizer.json"),
        ("tokenizer", "/fsx/bpe", "bpe"),
        ("tokenizer", "openai-community/gpt2", "openai-community/gpt2"),
    ],
)
def test_a_path_is_cut_down_to_its_name(row, given, shown):
    assert card_rows(data={row: given})[row] == shown


@pytest.mark.slow
def test_no_published_file_holds_a_path_and_each_record_has_the_sizes(converted, onnx_export, tmp_path):
    from jobs.model import gguf_file, huggingface, triton

    model, onnx = converted("llama")[1], onnx_export("llama")
    records = [model, onnx]
    for program in (triton, gguf_file, huggingface):
        output = f"{tmp_path}/{program.__name__}"
        records.append(program.export(ExportJob(output=output, model=model, onnx=onnx)))
    for record in records:
        sizes = record.sizes()
        assert sizes.keys() == {str(path) for path in Path(record.path).rglob("*") if path.is_file()}
        for path, size in sizes.items():
            assert size == (None if path == f"{model.path}/{CARD}" else os.path.getsize(path))
            content = Path(path).read_bytes()
            assert not [
                place for place in (tmp_path.parent, sys.prefix, Path.cwd()) if os.fsencode(place) in content
            ], path


@pytest.mark.slow
def test_a_scripts_card_knows_of_the_tokenizer_that_the_script_saved(converted, corpus, tmp_path):
    from jobs.model.convert import convert
    from tests.model.samples import convert_job

    left = Checkpoint(path=converted("llama")[1].path, id="left", step=10, engine="script")
    without = corpus.model_copy(update={"tokenizer_dir": ""})
    card = Path(convert(convert_job(left, without, tmp_path)).path, CARD).read_text()
    assert "AutoTokenizer" in card
    assert "no tokenizer" not in card
