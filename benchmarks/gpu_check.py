"""The torch engine on one GPU, with no network. Each part takes under 8 minutes and prints one JSON result.

    python -m benchmarks.gpu_check correctness | memory | speed | mfu | saves | fp8 [--cpu]

--cpu shrinks everything and compiles nothing. It tries the benchmark itself, and says nothing of a GPU.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jobs.contract.data import Corpus
from jobs.contract.events import Event, parse_event
from jobs.contract.model import ConvertedModel, ConvertJob
from jobs.contract.placement import RECORDS
from jobs.contract.train import TrainedModel, TrainJob
from jobs.contract.train_settings import TrainSettings
from jobs.corpus.indexed import write_indexed
from tasks.train.engines.base import TrainingPlan
from tasks.train.engines.torch import GPU_VARIABLES
from tasks.train.plan import make_plan

Result = dict[str, Any]
_VOCABULARY = 50257
_TOKENS_A_STEP = 131072
_CONTEXTS = {"llama/180m": 1024, "gpt3/126m": 2048}
_ENGINE = ("jobs.training.pretrain",)
_SMALL = {"layers": 1, "hidden": 32, "heads": 2, "kv_heads": 2, "ffn": 128, "context": 16, "dropout": 0}
_BF16_TOLERANCE, _RESUME_TOLERANCE = 0.05, 0.01


class Ran(NamedTuple):
    events: list[Event]
    record: bytes

    def of(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["kind"] == kind]

    @property
    def losses(self) -> list[float]:
        return [event["loss"] for event in self.of("step")]


class Bench:
    def __init__(self, folder: Path, gpu: bool, python: str) -> None:
        self.gpu, self._folder, self._python = gpu, folder, python
        self.warm_up, self.steps = (20, 150) if gpu else (2, 7)
        self.corpus = _learnable_corpus(folder, 20_000_000 if gpu else 20_000)

    def job(self, recipe: str, folder: str = "", **more: Any) -> TrainJob:
        full = {"model": {"dropout": 0}, "global_batch_size": _TOKENS_A_STEP // _CONTEXTS[recipe]}
        size = full if self.gpu else {"model": _SMALL, "global_batch_size": 2, "gpu_tflops": 1}
        usual = {"recipe": recipe, "nodes": 1, "max_steps": self.warm_up + self.steps, "split": [1, 0, 0]}
        plan = make_plan(TrainSettings.model_validate(usual | size | more), int(self.gpu))
        return self.job_of(plan, folder)

    def job_of(self, plan: TrainingPlan, folder: str = "") -> TrainJob:
        folder = folder or tempfile.mkdtemp(dir=self._folder)
        return TrainJob(
            folder=folder, settings=plan.settings, recipe=plan.recipe, corpus=self.corpus, gpus=self.gpu
        )

    def run(self, job: TrainJob | ConvertJob, program: tuple[str, ...] = _ENGINE) -> Ran:
        own = Path(tempfile.mkdtemp(dir=self._folder))
        (own / "settings.json").write_text(job.model_dump_json())
        argv = [self._python, "-m", *program, "--settings", str(own / "settings.json")]
        env = os.environ | GPU_VARIABLES | {RECORDS: str(own), "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(argv, env=env, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(program)} failed:\n{done.stdout[-3000:]}")
        record = (own / "0.json").read_bytes() if (own / "0.json").exists() else b""
        return Ran(list(filter(None, map(parse_event, done.stdout.splitlines()))), record)

    def seconds_a_step(self, ran: Ran) -> float:
        """By the clock, with all that happens between steps."""
        steps = ran.of("step") or ran.of("peer_step")
        first, last = steps[self.warm_up - 1], steps[-1]
        return float((last["time"] - first["time"]) / (last["step"] - first["step"]))


def _learnable_corpus(folder: Path, count: int) -> Corpus:
    """Each token is a little above the last."""
    prefix, steps = str(folder / "tokens"), np.random.default_rng(0).integers(1, 4, count)
    with write_indexed(prefix, _VOCABULARY) as writer:
        writer.add(steps.cumsum() % _VOCABULARY, np.array([count]))
    sizes = {"shard_tokens": [count], "tokens": count, "documents": 1}
    vocabulary = {"tokenizer_dir": "", "vocab_size": _VOCABULARY, "eod_id": _VOCABULARY - 1}
    return Corpus.model_validate({"fingerprint": "benchmark", "prefixes": [prefix], **sizes, **vocabulary})


def correctness(bench: Bench) -> Result:
    """The tuned path against plain fp32, a resume against an unbroken run, and the conversion's own check."""
    steps, short = (
        12,
        {"global_batch_size": 8, "optimizer": {"lr": 3e-4, "warmup_steps": 4, "decay_steps": 12}},
    )
    plain = bench.run(bench.job("llama/180m", **short, max_steps=steps, precision="fp32", compile=False))
    job = bench.job("llama/180m", **short, max_steps=steps, precision="bf16", checkpoint_every=steps // 2)
    tuned = bench.run(job)
    trained = TrainedModel.decode(tuned.record, "its record")
    Path(trained.checkpoint.path).rename(f"{job.folder}/last")
    resumed = bench.run(job)
    trained = TrainedModel.decode(resumed.record, "its record")
    place = {"name": "check", "output": f"{job.folder}/model", "fingerprint": "check"}
    conversion = ConvertJob(**place, checkpoint=trained.checkpoint, trained=trained, corpus=bench.corpus)
    model = ConvertedModel.decode(bench.run(conversion, ("jobs.model.convert",)).record, "its record")
    bf16 = np.abs(np.subtract(tuned.losses, plain.losses)).max()
    resume = np.abs(np.subtract(resumed.losses, tuned.losses[steps // 2 :])).max()
    return {
        "losses": [tuned.losses[0], tuned.losses[-1]],
        "bf16_against_fp32": bf16,
        "resumed_against_unbroken": resume,
        "conversion_logit_error": model.logit_error,
        "met": bool(bf16 < _BF16_TOLERANCE and resume < _RESUME_TOLERANCE),
    }


def memory(bench: Bench) -> Result:
    """The plan's estimate over the peak of the tensors. Without a GPU, that of fake tensors, uncompiled."""
    wide = {"recipe": "llama3/8b", "model": {"layers": 4}}
    cases: dict[str, Any] = {
        "llama/180m": {"recipe": "llama/180m"},
        "4 layers of llama3/8b": wide,
        "the same, recomputed": wide | {"activation_checkpointing": True},
    }
    results = {}
    for name, case in cases.items() if bench.gpu else list(cases.items())[1:2]:
        plan = make_plan(TrainSettings(nodes=1, compile=bench.gpu, **case), gpus_per_node=1)
        job = bench.job_of(plan).model_copy(update={"corpus": _no_data(plan)})
        estimate, peak = plan.memory.state + plan.memory.activations, _peak_bytes(job)
        results[name] = {"estimate_gib": estimate / 2**30, "peak_gib": peak / 2**30, "ratio": estimate / peak}
    return {"cases": results, "met": all(abs(each["ratio"] - 1) <= 0.15 for each in results.values())}


def _no_data(plan: TrainingPlan) -> Corpus:
    nothing = {"prefixes": [], "shard_tokens": [], "documents": 0, "tokens": 0, "eod_id": 0}
    return Corpus(fingerprint="", tokenizer_dir="", vocab_size=plan.recipe.model.vocab_size, **nothing)


def _peak_bytes(job: TrainJob) -> int:
    if not job.gpus:
        from benchmarks.fake_memory import peak_bytes

        return peak_bytes(job, world_size=1)
    os.environ.update(GPU_VARIABLES, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import torch

    from jobs.training.learner import Learner
    from jobs.training.world import join

    torch.compiler.reset()
    gc.collect()
    learner = Learner(job, world := join(job))
    rows = torch.zeros(job.recipe.micro_batch_size, job.recipe.model.context, dtype=torch.int64)
    # The first step compiles, and tries kernels on tensors of its own.
    for step in (1, 2):
        torch.cuda.reset_peak_memory_stats()
        learner.learn(step, [(rows.to(world.device),) * 2] * 2)
    return int(torch.cuda.max_memory_allocated())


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
        sys.exit("This GPU's peak isn't in jobs/training/metrics.py, so its MFU can't be told.")
    seconds = bench.seconds_a_step(ran)
    share = last["mfu"] * last["seconds"] / seconds
    return {
        "tokens_per_second": job.recipe.tokens_per_step / seconds,
        "mfu": share,
        "target": 0.45,
        "met": share >= 0.45,
    }


def saves(bench: Bench) -> Result:
    """With a validation split, as real runs have. The target is for the recipes' save every 30 minutes."""
    split, total = {"split": [8, 1, 1]}, bench.warm_up + bench.steps
    without = bench.seconds_a_step(bench.run(bench.job("llama/180m", **split)))
    # The last save comes after the last step, so two fall within the time that is measured.
    ran = bench.run(bench.job("llama/180m", **split, checkpoint_every=-(-total // 3)))
    cost = (bench.seconds_a_step(ran) - without) * bench.steps / 2
    return {
        "saves": len(ran.of("checkpoint")),
        "validations": len(ran.of("validation")),
        "seconds_a_save": cost,
        "share_of_this_run": 1 - without / bench.seconds_a_step(ran),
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


PARTS: dict[str, Callable[[Bench], Result]] = {
    part.__name__: part for part in (correctness, memory, speed, mfu, saves, fp8)
}


def _device(part: str, cpu: bool) -> str:
    if cpu:
        return "cpu"
    if part == "speed" and not find_spec("torchtitan"):
        sys.exit("The peer is missing. Install torchtitan 0.2.2: see docs/training.md.")
    if part == "fp8" and not find_spec("torchao"):
        sys.exit('torchao is missing. Run: pip install ".[fp8]"')
    # In a process of its own, so that this one holds no memory of the GPU's.
    ask = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"]
    if (found := subprocess.run(ask, capture_output=True, text=True)).returncode:
        sys.exit("torch finds no GPU. --cpu tries the benchmark without one.")
    return found.stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that trains")
    options = parser.parse_args()
    device = _device(options.part, options.cpu)
    with tempfile.TemporaryDirectory() as folder:
        result = PARTS[options.part](Bench(Path(folder), not options.cpu, options.python))
    print(json.dumps({"part": options.part, "device": device, **result}))
    sys.exit(options.part == "correctness" and not result["met"])


if __name__ == "__main__":
    main()
