"""The options of today's recipes and the schedules, against plain PyTorch."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest

from jobs.contract.errors import Mistake
from jobs.contract.optimizers import Optimizer
from tasks.train.plan import make_plan
from tests.conftest import unavailable
from tests.train.samples import events_in, largest_difference, make_documents, make_job

SHORT = {"max_steps": 4, "checkpoint_every": 2, "global_batch_size": 4, "micro_batch_size": 2}
HYBRID = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64}
HYBRID |= {"num_attention_heads": 4, "num_key_value_heads": 2}
OPTIONS = {
    "documents": {"document_masking": True},
    "documents, gpt": {"document_masking": True, "model": {"architecture": "gpt"}},
    "z-loss": {"z_loss": 0.1},
    "z-loss and documents, any config": {
        "z_loss": 0.1,
        "document_masking": True,
        "model": {
            "config": {
                "model_type": "gpt_neox",
                "hidden_size": 32,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "intermediate_size": 64,
            },
            "context": 16,
        },
    },
    "embeddings": {
        "optimizer": {"decay_embeddings": False, "weight_decay": 30, "warmup_steps": 0},
        "model": {"tie_embeddings": True},
    },
    "selective": {"activation_checkpointing": "selective"},
    "wsd": {"optimizer": {"schedule": "wsd", "cooldown_steps": 2, "warmup_steps": 1}},
    "fp8": {"precision": "fp8"},
    "olmo3": {"model": {"architecture": "olmo3", "layers": 4, "sliding_window": 4}},
    "yarn": {"model": {"architecture": "qwen3", "yarn_factor": 4, "yarn_context": 4}},
}


@pytest.fixture
def torchao(monkeypatch):
    if not (folder := Path(__file__).parents[2] / ".tools/torchao").exists():
        unavailable("Needs torchao: run .ci/install-torchao.")
    monkeypatch.syspath_prepend(folder)


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return make_documents(tmp_path_factory.mktemp("documents"))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_matches_plain_pytorch_and_resumes_bit_for_bit(
    name, engine, documents, tmp_path, capsys, request
):
    from tests.train.one_process import plain_losses

    if name == "fp8":
        request.getfixturevalue("torchao")
    settings = SHORT | OPTIONS[name]
    last = engine(corpus=documents, **settings).checkpoint.path
    steps = events_in(capsys.readouterr().out, "step")
    ours = np.array([(each["loss"], each["grad_norm"]) for each in steps])
    plain = plain_losses(make_job(tmp_path, documents, **settings))
    assert ours == pytest.approx(plain, rel=0.03 if name == "fp8" else 2e-5)
    assert all(each["peak_memory_gib"] > 0 for each in steps)

    unbroken = shutil.move(last, tmp_path / "unbroken")
    assert largest_difference(engine(corpus=documents, **settings).checkpoint.path, unbroken) == 0


@pytest.mark.slow
def test_fp8_rounds_otherwise_than_bf16(engine, torchao):
    fp8, bf16, fp32 = (
        engine(name, precision=name, max_steps=1).first_loss for name in ("fp8", "bf16", "fp32")
    )
    assert len({fp8, bf16, fp32}) == 3


@pytest.mark.slow
def test_the_attention_of_gpus_needs_no_dense_mask_and_gives_the_same_logits():
    import torch
    from torch.nn.attention.flex_attention import BlockMask

    from jobs.contract.recipe import ModelShape
    from jobs.train.model.build import BLOCK_SPARSE, build_on_meta, initialize

    ids, positions = torch.arange(16)[None], torch.tensor([[*range(5), *range(11)]])
    logits, masks = [], []
    for attention in ("sdpa", BLOCK_SPARSE):
        model = build_on_meta(ModelShape(layers=1, hidden=32, heads=2, kv_heads=1, ffn=32), 100, 0, attention)
        initialize(model, "", list(model.modules()), torch.device("cpu"), 0)
        model.model.layers[0].register_forward_pre_hook(
            lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True
        )
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            logits.append(model(ids, position_ids=positions, use_cache=False).logits)
    assert isinstance(masks[1], BlockMask)
    torch.testing.assert_close(*logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bloom", "hidden_size": 16, "n_layer": 1, "n_head": 2},
        # With fresh weights, these two leak only a little.
        HYBRID | {"model_type": "lfm2", "hidden_size": 256, "layer_types": ["conv", "full_attention"]},
        HYBRID
        | {"model_type": "jamba", "use_mamba_kernels": False, "attn_layer_offset": 1, "num_experts": 2},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_model_that_looks_across_documents_is_refused(engine, config):
    with pytest.raises(Mistake, match="can't keep packed documents apart"):
        engine(document_masking=True, model={"config": config, "context": 16})


def test_a_configs_attention_dropout_is_refused_before_gpus_mask_documents(mock_run, monkeypatch):
    from tasks.train import preflight

    monkeypatch.setattr("tasks.recipes.shapes._census", lambda config: None)
    model = {"config": HYBRID | {"model_type": "llama", "attention_dropout": 0.1}}
    run = mock_run(train={"model": model, "document_masking": True})
    with pytest.raises(Mistake, match="needs attention_dropout: 0 in train"):
        preflight._check_data_fits(run, make_plan(run.settings.train, gpus_per_node=8))


@pytest.mark.slow
def test_the_profilers_trace(engine, tmp_path):
    engine(profile=True)
    assert b"aten::mm" in gzip.decompress((tmp_path / "run/traces/step-3.json.gz").read_bytes())


@pytest.mark.slow
def test_a_wsd_run_that_is_extended_equals_one_that_was_always_that_long(engine, tmp_path):
    wsd = {"optimizer": {"schedule": "wsd", "cooldown_steps": 3, "warmup_steps": 1}, "keep_checkpoints": 1}
    engine(max_steps=6, **wsd)
    extended, long = engine(max_steps=9, **wsd), engine("long", max_steps=9, **wsd)
    assert largest_difference(extended.checkpoint.path, long.checkpoint.path) == 0
    assert [path.name for path in Path(tmp_path, "run").glob("cooled-*/*")] == ["step-00000006"]


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "constant"}, [4, 8, 8, 8, 8, 8, 8]),
        ({"schedule": "linear"}, [4, 8, 6.5, 5, 3.5, 2, 2]),
        ({"schedule": "wsd", "cooldown_steps": 2}, [4, 8, 8, 8, 5, 2, 2]),
        ({"schedule": "wsd", "cooldown_steps": 9, "from_step": 4, "from_lr": 6}, [6, 6, 6, 6, 4, 2, 2]),
        ({"from_step": 4, "from_lr": 6}, [6, 6, 6, 6, 4, 2, 2]),
        ({"from_step": 4, "from_lr": 1}, [1] * 7),
    ],
)
def test_schedules(settings, rates):
    optimizer = Optimizer(lr=8, min_lr_ratio=0.25, warmup_steps=2, decay_steps=6, **settings)
    assert [optimizer.rate(step) for step in range(1, 8)] == pytest.approx(rates)
