"""The parts that time whole steps against a target: `speed`, `mfu`, `saves`, `fp8` and `muon`."""

import sys

from benchmarks.gpu_check.bench import Bench, Result


def speed(bench: Bench) -> Result:
    """Beside torchtitan, which runs only on a GPU. Without one the peer is transformers."""
    peer = "torchtitan" if bench.gpu else "transformers"
    job = bench.job("llama/180m")
    ours = bench.seconds_a_step(bench.run(job))
    theirs = bench.seconds_a_step(bench.run(bench.job("llama/180m"), ("benchmarks.training_peers", peer)))
    rates = {"ours": job.recipe.tokens_per_step / ours, peer: job.recipe.tokens_per_step / theirs}
    return {"tokens_per_second": rates, "ratio": theirs / ours, "target": 1.10, "met": theirs / ours >= 1.10}


def mfu(bench: Bench) -> Result:
    job = bench.job("gpt3/126m")
    ran = bench.run(job)
    if "mfu" not in (last := ran.of("step")[-1]):
        sys.exit("This GPU's peak isn't in jobs/train/metrics.py, so its MFU can't be told.")
    seconds = bench.seconds_a_step(ran)
    share = last["mfu"] * last["seconds"] / seconds
    return {
        "tokens_per_second": job.recipe.tokens_per_step / seconds,
        "mfu": share,
        "target": 0.45,
        "met": share >= 0.45,
    }


def saves(bench: Bench) -> Result:
    """With a validation split, as real runs have. The target is for the recipes' save every 30 minutes.

    Only the second of three saves is timed, with the steps that its writing slows. The first allocates the
    host's buffer, and the last comes with the run's only validation, which has to compile.
    """
    every = (bench.warm_up + bench.steps) // 3
    settings = {"split": [8, 1, 1], "max_steps": 3 * every, "validate_every": 3 * every}
    without = bench.seconds_a_step(bench.run(bench.job("llama/180m", **settings)), after=2 * every)
    ran = bench.run(bench.job("llama/180m", **settings, checkpoint_every=every))
    seconds = bench.seconds_a_step(ran, after=2 * every)
    cost = (seconds - without) * every
    return {
        "saves": len(ran.of("checkpoint")),
        "validations": len(ran.of("validation")),
        "timed_steps": [2 * every + 1, 3 * every],
        "validated_after_steps": [event["step"] for event in ran.of("validation")],
        "seconds_a_save": cost,
        "share_of_this_run": 1 - without / seconds,
        "share_of_30_minutes": cost / 1800,
        "target": 0.02,
        "met": cost / 1800 < 0.02,
    }


def fp8(bench: Bench) -> Result:
    """Four layers of Llama 3 8B's width, beside bf16. On CPUs it is emulated, and far slower."""
    wide = {"layers": 4, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336, "context": 8192}
    size = {"model": wide, "global_batch_size": 2, "micro_batch_size": 2} if bench.gpu else {}
    ran = {each: bench.run(bench.job("llama/180m", **size, precision=each)) for each in ("bf16", "fp8")}
    ratio = bench.seconds_a_step(ran["bf16"]) / bench.seconds_a_step(ran["fp8"])
    losses = {name: each.losses[-1] for name, each in ran.items()}
    return {"last_losses": losses, "ratio": ratio, "target": 1.25, "met": ratio >= 1.25}


def muon(bench: Bench) -> Result:
    """What Muon adds to AdamW's step, at the recipe's own batch. More GPUs share out both alike."""
    size = {"global_batch_size": 0, "max_steps": 3 * bench.warm_up} if bench.gpu else {}
    ran = {
        name: bench.run(bench.job("llama/180m", **size, optimizer={"name": name}))
        for name in ("adamw", "muon")
    }
    seconds = {name: bench.seconds_a_step(each) for name, each in ran.items()}
    share = 1 - seconds["adamw"] / seconds["muon"]
    losses = {name: each.losses[-1] for name, each in ran.items()}
    return {
        "seconds_a_step": seconds,
        "last_losses": losses,
        "share": share,
        "target": 0.05,
        "met": share < 0.05,
    }
