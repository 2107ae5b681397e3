"""The part `flex_attention`: document masking by FlexAttention's block mask, beside a dense mask."""

from typing import Any

import numpy as np

from benchmarks.gpu_check.bench import (
    BF16_TOLERANCE,
    COMPARED_STEPS,
    Bench,
    Result,
    largest_difference,
)
from jobs.contract.train import TrainJob

_LONG = {
    "model": {"dropout": 0, "context": 8192},
    "global_batch_size": 8,
    "micro_batch_size": 4,
    "max_steps": 60,
}
_ROWS = 2
_FP32_TOLERANCE = 0.01


def flex_attention(bench: Bench) -> Result:
    """Train with each mask and with none. Then compare logits and gradients, which show a leak sooner."""
    size = (_LONG if bench.gpu else {}) | {"split": [8, 1, 1], "validation_batches": 1}
    masked = size | {"document_masking": True}
    ran = {
        "block_mask": bench.run(job := bench.job("llama/180m", **masked)),
        "dense_mask": bench.run(bench.job("llama/180m", **masked), ("benchmarks.gpu_check.dense_mask",)),
        "no_mask": bench.run(bench.job("llama/180m", **size)),
    }
    rates = {name: job.recipe.tokens_per_step / bench.seconds_a_step(each) for name, each in ran.items()}
    losses = largest_difference(*(ran[name].losses[:COMPARED_STEPS] for name in ("block_mask", "dense_mask")))
    errors, leaks = _against_a_dense_mask(bench.job("llama/180m", document_masking=True))
    return {
        "tokens_per_second": rates,
        "times_the_dense_masks_speed": rates["block_mask"] / rates["dense_mask"],
        "losses_against_dense": losses,
        "errors_against_dense": errors,
        "errors_with_no_mask": leaks,
        "met": losses < BF16_TOLERANCE and max(errors.values()) < _FP32_TOLERANCE < min(leaks.values()),
    }


def _against_a_dense_mask(job: TrainJob) -> tuple[dict[str, float], dict[str, float]]:
    """Return the relative errors of the block mask, and those of no mask, which show what a leak gives."""
    from jobs.train.data.batches import as_rows
    from jobs.train.data.sequences import open_sequences
    from jobs.train.model.build import BLOCK_SPARSE

    sequences = open_sequences(job, "train")
    assert sequences
    rows = np.stack([as_rows(sequences[number], job.corpus.eod_id) for number in range(_ROWS)], axis=1)
    dense = _outputs(job, "sdpa", *rows)

    def errors(outputs: dict[str, Any]) -> dict[str, float]:
        return {name: float((outputs[name] - right).norm() / right.norm()) for name, right in dense.items()}

    return errors(_outputs(job, BLOCK_SPARSE, *rows)), errors(_outputs(job, "sdpa", *rows[:2]))


def _outputs(job: TrainJob, attention: str, *rows: np.ndarray) -> dict[str, Any]:
    """Return the logits in fp32, and on a GPU the gradients. FlexAttention has no backward pass on CPUs."""
    import torch

    from jobs.train.model.build import build_on_meta, initialize
    from jobs.train.model.parallel import WithLoss

    device = torch.device("cuda" if job.gpus else "cpu")
    model = build_on_meta(job.recipe.model, job.vocab_size, job.corpus.eod_id, attention)
    initialize(model, "", list(model.modules()), device, job.settings.seed)
    ids, labels, *positions = (torch.from_numpy(each).to(device, torch.int64) for each in rows)
    with (
        torch.set_grad_enabled(job.gpus),
        torch.compiler.set_stance("default" if job.gpus else "force_eager"),
    ):
        logits = WithLoss(model, None)(ids, None, *positions)
    if not job.gpus:
        return {"logits": logits}
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return {"logits": logits.detach(), "gradients": gradients}
