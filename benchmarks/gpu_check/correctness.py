"""The part `correctness`: whether the tuned path computes what the plain one does."""

from pathlib import Path

from benchmarks.gpu_check.bench import (
    BF16_TOLERANCE,
    COMPARED_STEPS,
    RESUME_TOLERANCE,
    SHORT_RUN,
    Bench,
    Result,
    largest_difference,
)
from jobs.contract.model import ConvertedModel, ConvertJob
from jobs.contract.train import TrainedModel


def correctness(bench: Bench) -> Result:
    """The tuned path against plain fp32, a resume against an unbroken run, and the conversion's own check."""
    half = COMPARED_STEPS // 2
    settings = SHORT_RUN | {"split": [8, 1, 1], "validate_every": half, "validation_batches": 1}
    plain = bench.run(bench.job("llama/180m", **settings, precision="fp32", compile=False))
    job = bench.job("llama/180m", **settings, precision="bf16", checkpoint_every=half)
    tuned = bench.run(job)
    trained = TrainedModel.decode(tuned.record, "its record")
    Path(trained.checkpoint.path).rename(f"{job.folder}/last")
    resumed = bench.run(job)
    trained = TrainedModel.decode(resumed.record, "its record")
    place = {"name": "check", "output": f"{job.folder}/model", "fingerprint": "check"}
    conversion = ConvertJob(**place, checkpoint=trained.checkpoint, trained=trained, corpus=bench.corpus)
    model = ConvertedModel.decode(bench.run(conversion, ("jobs.model.convert",)).record, "its record")
    bf16 = largest_difference(tuned.losses + tuned.validation_losses, plain.losses + plain.validation_losses)
    resume = largest_difference(resumed.losses, tuned.losses[half:])
    return {
        "losses": [tuned.losses[0], tuned.losses[-1]],
        "validation_losses": tuned.validation_losses,
        "bf16_against_fp32": bf16,
        "resumed_against_unbroken": resume,
        "conversion_logit_error": model.logit_error,
        "met": bf16 < BF16_TOLERANCE and resume < RESUME_TOLERANCE,
    }
