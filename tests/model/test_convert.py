import json
import subprocess
import sys
from pathlib import Path

import pytest

from jobs.contract.errors import Mistake

pytestmark = pytest.mark.slow

SAVE_SHARDED = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

folder = sys.argv[1]
children = [os.fork(), os.fork()]
rank = 2 * bool(children[0]) + bool(children[1])
dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=4)
mesh = init_device_mesh("cpu", (2, 2))
state = {}
for number, (name, tensor) in enumerate(torch.load(f"{folder}/whole.pt").items()):
    state[name] = distribute_tensor(tensor, mesh, [Shard(0), Shard(number % tensor.ndim)])
dcp.save(state, checkpoint_id=f"{folder}/sharded")
dist.barrier()
os._exit(0)
"""


@pytest.mark.parametrize(
    ("architecture", "published"),
    [
        ("gpt", "GPT2LMHeadModel"),
        ("llama", "LlamaForCausalLM"),
        ("gpt_improved", "StableLmForCausalLM"),
        ("mixtral", "MixtralForCausalLM"),
    ],
)
def test_transformers_loads_the_same_model(converted, architecture, published):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.model.samples import END, VOCABULARY

    trained, record = converted(architecture)
    model, tokenizer = (kind.from_pretrained(record.path) for kind in (AutoModelForCausalLM, AutoTokenizer))
    ids = tokenizer("parser.add_argument('--size', help='Größe')", return_tensors="pt").input_ids

    assert type(model).__name__ == published
    assert model.config.vocab_size == len(tokenizer) == VOCABULARY
    assert tokenizer.decode(model.generation_config.eos_token_id) == END
    assert model.num_parameters() == record.parameters
    torch.testing.assert_close(model(ids).logits, trained(ids).logits[..., :VOCABULARY], atol=1e-4, rtol=1e-4)
    index = json.loads(Path(record.path, "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    assert all(Path(path).exists() for path in record.paths())


def test_tensors_split_over_four_processes_are_put_together(converted, tmp_path):
    import torch

    from jobs.model.sources.distributed import DistributedCheckpoint
    from tests.model.samples import weights_of

    weights = weights_of(converted("llama")[0]) | {"uneven": torch.randn(7, 5, 3)}
    torch.save(weights, tmp_path / "whole.pt")
    subprocess.run([sys.executable, "-c", SAVE_SHARDED, tmp_path], check=True, timeout=400)

    stored = DistributedCheckpoint(str(tmp_path / "sharded"))
    assert len(list((tmp_path / "sharded").glob("*.distcp"))) == 4
    assert all(torch.equal(stored.read(name), tensor) for name, tensor in weights.items())
    assert torch.equal(stored.read("uneven", index=5), weights["uneven"][5])


def convert_changed(model, corpus, folder, change, precision="fp32", **settings):
    from jobs.model.convert import convert
    from tests.model.samples import convert_job, save_checkpoint, weights_of

    weights = {name: tensor.clone() for name, tensor in weights_of(model).items()}
    change(weights)
    checkpoint = save_checkpoint(model, folder, weights=weights, precision=precision)
    return convert(convert_job(checkpoint, corpus, folder, **settings))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("architecture", "first", "second"),
    [
        ("llama", "model.layers.1.self_attn.k_proj.weight", "model.layers.1.self_attn.v_proj.weight"),
        ("llama", "model.layers.0.input_layernorm.weight", "model.layers.1.input_layernorm.weight"),
        ("gpt", "transformer.h.0.attn.c_proj.weight", "transformer.h.1.attn.c_proj.weight"),
    ],
)
def test_two_swapped_tensors_are_caught(converted, corpus, tmp_path, architecture, first, second, dtype):
    def swap(weights):
        a, b = f"model.{first}", f"model.{second}"
        weights[a], weights[b] = weights[b], weights[a]

    with pytest.raises(Mistake, match="doesn't give the outputs recorded"):
        convert_changed(converted(architecture)[0], corpus, tmp_path, swap, dtype=dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoints"]


@pytest.mark.parametrize(
    ("change", "dtype", "message"),
    [
        (lambda w: w.pop("model.lm_head.weight"), "auto", "has no tensor model.lm_head.weight"),
        (lambda w: w["model.lm_head.weight"][3].fill_(float("nan")), "auto", "lm_head.weight holds NaN"),
        (lambda w: w["model.lm_head.weight"][3].fill_(1e6), "float16", "too large for float16"),
        (lambda w: w["model.model.norm.weight"].resize_(3), "auto", r"has the shape \[3\]"),
    ],
)
def test_a_bad_tensor_is_named(converted, corpus, tmp_path, change, dtype, message):
    with pytest.raises(Mistake, match=message):
        convert_changed(converted("llama")[0], corpus, tmp_path, change, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "precision", "stored"), [("auto", "bf16", "BF16"), ("float16", "fp32", "F16")]
)
def test_the_chosen_type_is_stored(converted, corpus, tmp_path, dtype, precision, stored):
    from safetensors import safe_open

    record = convert_changed(converted("gpt")[0], corpus, tmp_path, len, precision, dtype=dtype)

    with safe_open(f"{record.path}/model.safetensors", "pt") as file:
        assert file.get_slice("transformer.wte.weight").get_dtype() == stored
    assert json.loads(Path(record.path, "config.json").read_text())["dtype"] == record.dtype
    assert 1e-5 < record.logit_error < 0.02


@pytest.mark.parametrize("architecture", ["gpt", "llama"])
@pytest.mark.parametrize("memory", [0, 600_000])
def test_a_model_that_outgrows_memory_is_checked_from_disk(
    converted, corpus, tmp_path, monkeypatch, architecture, memory
):
    import torch

    from jobs.train.model import loading

    model = converted(architecture)[0]
    in_memory = convert_changed(model, corpus, tmp_path / "a", len, dtype="bfloat16")
    monkeypatch.setattr(loading, "available_memory", lambda: memory)
    from_disk = convert_changed(model, corpus, tmp_path / "b", len, dtype="bfloat16")

    assert from_disk.logit_error == pytest.approx(in_memory.logit_error, rel=1e-3)
    with loading.loaded(from_disk.path, torch.float32) as offloaded:
        assert any(parameter.is_meta for parameter in offloaded.parameters())


def test_the_card_has_data_settings_and_results_as_text(converted, corpus, tmp_path):
    from jobs.model.card import model_card
    from tests.model.samples import convert_job, save_checkpoint

    model, record = converted("llama")
    job = convert_job(save_checkpoint(model, tmp_path, validation_loss=3.25), corpus, tmp_path)
    job.name, job.data = "<b>run</b>", {"source": "a|b\n<script>*.jsonl"}
    card = model_card(job, record, has_tokenizer=True)

    assert r"| source | a\|b \<script\>\*.jsonl |" in card
    assert "<b>" not in card
    assert f"| tokens | {corpus.tokens:,} |" in card
    assert "| model.context | 64 |" in card
    assert "| validation loss | 3.25 |" in card


def test_a_model_of_synthetic_data_converts_without_a_tokenizer(converted, corpus, tmp_path):
    synthetic = corpus.model_copy(update={"prefixes": [], "tokenizer_dir": "", "vocab_size": 0})
    record = convert_changed(converted("llama")[0], synthetic, tmp_path, len)

    assert record.parameters == converted("llama")[1].parameters
    assert "tokenizer.json" not in record.files


def test_a_flipped_bit_in_the_checkpoint_is_caught(converted, corpus, tmp_path):
    from jobs.model.convert import convert
    from jobs.train.checkpoints.store import checksum
    from tests.model.samples import convert_job, save_checkpoint

    checkpoint = save_checkpoint(converted("llama")[0], tmp_path)
    stored = Path(checkpoint.path, "__0_0.distcp")
    checkpoint.files = {stored.name: checksum(stored)}
    content = bytearray(stored.read_bytes())
    content[5000] ^= 1
    stored.write_bytes(content)

    with pytest.raises(Mistake, match=r"is damaged: __0_0\.distcp"):
        convert(convert_job(checkpoint, corpus, tmp_path))
