"""The whole pipeline as GPUs run it, with Inductor and under the agent, on each torch of tests/torches.py."""

import json
import sysconfig
from pathlib import Path

import pytest

from tests.torches import TORCHES, python_with

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torches")]


# In CI the older ones have the same settings traced and converted, in test_gpu_settings.py.
@pytest.mark.parametrize(
    "torch", [*(pytest.param(each, marks=pytest.mark.thorough) for each in TORCHES[:-1]), TORCHES[-1]]
)
def test_real_text_becomes_a_model_compiled_in_bf16_on_two_nodes(torch, tmp_path, cli, prefect_server):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Python's own library is real text that every machine has.
    texts = [path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib"), "email").glob("*.py"))]
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    run = {
        "data": {"source": "text.jsonl", "tokenizer": "openai-community/gpt2"},
        "train": {"nodes": 2, "compile": True, "precision": "bf16", "max_steps": 30, "global_batch_size": 4},
    }
    run["train"] |= {"validate_every": 15, "checkpoint_every": 15}
    (tmp_path / "run.yaml").write_text(json.dumps(run))
    (tmp_path / "mock.yaml").write_text(json.dumps({"kind": "mock", "python": python_with(torch)}))

    kernels = tmp_path / "kernels"
    done = cli(
        "pretrain", "run.yaml", "--cluster=mock.yaml", "--json", env={"TORCHINDUCTOR_CACHE_DIR": str(kernels)}
    )

    assert done.returncode == 0, done.stderr[-5000:]
    stages = json.loads(done.stdout)["stages"]
    train = stages["train"]["outputs"]
    assert (len(stages["train"]["jobs"]), train["interruptions"]) == (1, [])
    assert list(kernels.rglob("*.so"))
    assert train["first_loss"] - train["final_loss"] > 3
    assert list(Path(stages["export"]["outputs"]["onnx"]).parent.rglob("*.onnx"))
    folder = stages["convert"]["outputs"]["model_dir"]
    ids = AutoTokenizer.from_pretrained(folder)(texts[1][:2000], return_tensors="pt").input_ids[:, -64:]
    assert AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss < train["first_loss"] - 1
