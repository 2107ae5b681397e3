"""A mixture of experts is trained with its load-balancing loss, which is reported apart."""

import signal
import time
from unittest.mock import Mock

import pytest

from tests.train.samples import events_in, make_corpus, make_job

pytestmark = pytest.mark.slow

SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
}
MIXTRAL = SHAPE | {"model_type": "mixtral", "num_local_experts": 4}


@pytest.fixture
def train(tmp_path, capsys):
    """Gives the job and its log."""
    import torch
    import torch.distributed as dist

    from jobs.train.engines.torch import loop
    from jobs.train.world import join

    def trained(name, config, **settings):
        model = {"config": config, "context": 16}
        job = make_job(tmp_path / name, corpus, model=model, **{"max_steps": 2} | settings)
        world = join(job)
        torch.set_num_threads(1)
        loop.train(job, world, Mock(), time.monotonic())
        return job, capsys.readouterr().out

    corpus = make_corpus(tmp_path / "corpus")
    handler, threads = signal.getsignal(signal.SIGTERM), torch.get_num_threads()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield trained
    dist.destroy_process_group()
    signal.signal(signal.SIGTERM, handler)
    torch.set_num_threads(threads)


def first_step_by_transformers(job, micro_batches):
    """The loss, the load-balancing loss and the gradient's norm, given each micro-batch's rows."""
    import numpy as np
    import torch

    from jobs.train.data.sequences import open_sequences
    from tests.train.one_process import _first_model

    model, sequences, loss, aux = _first_model(job), open_sequences(job, "train"), 0, 0
    for rows in micro_batches:
        tokens = torch.from_numpy(np.stack([sequences[row] for row in rows]))
        labels, share = tokens[:, 1:].contiguous(), len(rows) / job.recipe.global_batch_size
        output = model(tokens[:, :-1], labels=labels, shift_labels=labels, output_router_logits=True)
        (share * output.loss).backward()
        aux += share * output.aux_loss.item()
        loss += share * (output.loss - model.config.router_aux_loss_coef * output.aux_loss).item()
    return loss, aux, torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_step_has_the_losses_and_gradient_that_transformers_gives(train, recomputed):
    # Five sequences in two micro-batches of three leave a row of padding, which must not count as load.
    sizes = {"global_batch_size": 5, "micro_batch_size": 3, "activation_checkpointing": recomputed}
    job, log = train("run", MIXTRAL | {"router_aux_loss_coef": 3.0}, **sizes)
    step = events_in(log, "step")[0]
    expected = first_step_by_transformers(job, [[0, 1, 2], [3, 4]])
    assert (step["loss"], step["aux_loss"], step["grad_norm"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (MIXTRAL, "router_aux_loss_coef"),
        (
            {
                "model_type": "jetmoe",
                "num_hidden_layers": 1,
                "hidden_size": 32,
                "intermediate_size": 32,
                "kv_channels": 8,
                "num_key_value_heads": 2,
            },
            "aux_loss_coef",
        ),
        (
            SHAPE | {"model_type": "glm4_moe", "n_routed_experts": 4, "moe_intermediate_size": 32},
            "aux_loss_alpha",
        ),
    ],
    ids=["mixtral", "jetmoe", "no loss of its own"],
)
def test_the_weight_changes_what_is_learnt_and_is_no_part_of_the_loss(train, config, key):
    logs = [train(str(weight), config | {key: weight})[1] for weight in (0.0, 10.0)]
    without, weighted = (events_in(log, "step") for log in logs)
    assert (without[0]["loss"], without[0]["aux_loss"]) == (weighted[0]["loss"], weighted[0]["aux_loss"])
    assert weighted[0]["grad_norm"] > without[0]["grad_norm"]
    assert weighted[1]["loss"] != without[1]["loss"]


def test_a_family_with_no_weight_gets_the_usual_one_unless_it_is_set_to_0(train):
    config = SHAPE | {"model_type": "glm4_moe", "n_routed_experts": 4, "moe_intermediate_size": 32}

    def norm(name, config, **settings):
        return events_in(train(name, config, max_steps=1, **settings)[1], "step")[0]["grad_norm"]

    without = norm("off", config, aux_loss=0)
    assert (
        norm("zero", config | {"router_aux_loss_coef": 0})
        == norm("begun", config, aux_loss="config")
        == without
    )
    assert norm("default", config) == norm("usual", config, aux_loss=0.01) != without


@pytest.mark.parametrize("recomputed", [True, "selective"])
def test_recomputed_logits_are_not_kept(train, recomputed, monkeypatch):
    from jobs.train.model import parallel
    from jobs.train.optim import adamw

    made, kept, update = [], [], adamw.ShardedAdamW.update
    routers = parallel.Routers
    monkeypatch.setattr(parallel, "Routers", lambda *given: made.append(routers(*given)) or made[0])

    def looking(self, step):
        kept.extend(record.logits for record in made[0]._records)
        return update(self, step)

    monkeypatch.setattr(adamw.ShardedAdamW, "update", looking)
    train("run", MIXTRAL, activation_checkpointing=recomputed, max_steps=1)
    assert kept == [None, None]


def test_tensorboard_gets_it_too(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job, log = train("run", MIXTRAL)
    tensorboard = EventAccumulator(f"{job.folder}/tensorboard").Reload()
    logged = [event["aux_loss"] for event in events_in(log, "step")]
    assert [each.value for each in tensorboard.Scalars("aux_loss")] == pytest.approx(logged)


def test_a_dense_model_of_a_family_with_experts_has_none(train):
    _, log = train("run", SHAPE | {"model_type": "qwen3_moe", "mlp_only_layers": [0, 1]})
    assert [event.get("aux_loss") for event in events_in(log, "step")] == [None, None]


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 16},
        {"model_type": "gpt_oss", "num_local_experts": 4, "head_dim": 8},
        {"model_type": "granitemoe", "num_local_experts": 4},
        {"model_type": "jetmoe", "kv_channels": 8, "num_key_value_heads": 2},
        {"model_type": "jamba", "num_experts": 4, "use_mamba_kernels": False, "attn_layer_offset": 1},
        {"model_type": "doge", "is_moe": True, "num_experts": 16},
    ],
    ids=lambda config: config["model_type"],
)
def test_each_familys_loss_is_the_one_that_its_own_model_gives(config):
    import torch
    import transformers

    from jobs.train.model.balancing import Balancing, Routers

    torch.manual_seed(0)
    keys = transformers.AutoConfig.for_model(**SHAPE | {"vocab_size": 64, "initializer_range": 0.5} | config)
    model, ids = transformers.AutoModelForCausalLM.from_config(keys), torch.randint(64, (2, 8))
    routers = Routers(model, Balancing.of(model))
    own = model(ids, output_router_logits=True, use_cache=False).aux_loss
    assert routers.loss(torch.ones_like(ids, dtype=torch.bool)).item() == pytest.approx(own.item(), rel=1e-5)
