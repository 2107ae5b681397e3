"""The peers of `benchmarks.gpu_check`. Each trains the same job on the same data, and prints its steps.

python -m benchmarks.training_peers transformers|torchtitan --settings FILE
"""

import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch

from jobs.contract import program
from jobs.contract.events import emit
from jobs.contract.recipe import ModelShape, padded_vocabulary
from jobs.contract.train import TrainJob
from jobs.train.data.sequences import open_sequences


def _micro_batches(job: TrainJob) -> Iterator[torch.Tensor]:
    """Read before the clock starts and then repeated, so that our reader can't slow a peer."""
    sequences, rows = open_sequences(job, "train"), _rows(job)
    assert sequences
    batches = [torch.from_numpy(np.stack([sequences[n * rows + r] for r in range(rows)])) for n in range(64)]
    return (batches[number % len(batches)] for number in count())


def _rows(job: TrainJob) -> int:
    return min(job.recipe.micro_batch_size, job.recipe.global_batch_size)


def _report(job: TrainJob, step: int) -> None:
    if job.gpus:
        torch.cuda.synchronize()
    emit("peer_step", step=step, time=time.time())


def _transformers(job: TrainJob) -> None:
    from transformers import AutoModelForCausalLM

    from jobs.train.model.build import build_on_meta

    device, recipe = "cuda" if job.gpus else "cpu", job.recipe
    config = build_on_meta(recipe.model, job.vocab_size, job.corpus.eod_id).config
    model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").to(device)
    forward = torch.compile(model) if job.settings.compile else model
    optimizer, batches = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), _micro_batches(job)
    for step in range(1, recipe.max_steps + 1):
        for _ in range(recipe.global_batch_size // _rows(job)):
            tokens = next(batches)[:, :-1].to(device)
            with torch.autocast(device, torch.bfloat16, enabled=job.gpus):
                loss = forward(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.optimizer.clip)
        optimizer.step()
        optimizer.zero_grad()
        _report(job, step)


def torchtitan_llama(shape: ModelShape, vocab_size: int) -> Any:
    from torchtitan.models import llama3

    return llama3.TransformerModelArgs(
        dim=shape.hidden,
        n_layers=shape.layers,
        n_heads=shape.heads,
        n_kv_heads=shape.kv_heads,
        vocab_size=padded_vocabulary(vocab_size),
        max_seq_len=shape.context,
        rope_theta=shape.rotary_base,
        # It rounds the feed-forward width up to a multiple of this, which makes it exactly this.
        multiple_of=shape.ffn,
    )


def _torchtitan(job: TrainJob) -> None:
    from torchtitan.config import JobConfig
    from torchtitan.models import llama3
    from torchtitan.protocols.train_spec import register_train_spec
    from torchtitan.train import Trainer

    shape, recipe = job.recipe.model, job.recipe
    size = torchtitan_llama(shape, job.vocab_size)
    batches = (({"input": tokens[:, :-1]}, tokens[:, 1:]) for tokens in _micro_batches(job))
    ours = {
        "model_args": {"peer": size},
        "build_tokenizer_fn": None,
        "build_dataloader_fn": lambda **_: batches,
    }
    register_train_spec("peer", replace(llama3.get_train_spec(), **ours))
    config = JobConfig()
    config.job.dump_folder, config.model.name, config.model.flavor = job.folder, "peer", "peer"
    config.training.seq_len, config.training.steps = shape.context, recipe.max_steps
    config.training.local_batch_size, config.training.global_batch_size = _rows(job), recipe.global_batch_size
    config.compile.enable, config.activation_checkpoint.mode = bool(job.settings.compile), "none"

    class Reporting(Trainer):
        def train_step(self, batches: Any) -> None:
            super().train_step(batches)
            _report(job, self.step)

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    Reporting(config).train()


if __name__ == "__main__":
    program.main(TrainJob, {"transformers": _transformers, "torchtitan": _torchtitan}[sys.argv.pop(1)])
