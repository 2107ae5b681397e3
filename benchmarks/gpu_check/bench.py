"""What the parts share: a corpus, jobs of the right size, and running a program to read its events."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jobs.contract.data import Corpus
from jobs.contract.events import Event, parse_event
from jobs.contract.model import ConvertJob
from jobs.contract.placement import ATTEMPT, RECORDS
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from jobs.data.indexed import write_indexed
from tasks.train.engines.base import TrainingPlan
from tasks.train.engines.torch import GPU_VARIABLES
from tasks.train.plan import make_plan

Result = dict[str, Any]
ENGINE = ("jobs.train.engines.torch.pretrain",)
SETTINGS_FILE = "settings.json"
BF16_TOLERANCE, RESUME_TOLERANCE = 0.05, 0.01
COMPARED_STEPS = 12
SHORT_RUN: dict[str, Any] = {
    "global_batch_size": 8,
    "max_steps": COMPARED_STEPS,
    "optimizer": {"lr": 3e-4, "warmup_steps": 4, "decay_steps": COMPARED_STEPS},
}
"""For comparing losses, which rounding drives apart in a longer run."""
_PROJECT = Path(__file__).parents[2]
_VOCABULARY = 50257
_TOKENS_A_STEP = 131072
_CONTEXTS = {"llama/180m": 1024, "gpt3/126m": 2048}
_SMALL = {"layers": 1, "hidden": 32, "heads": 2, "kv_heads": 2, "ffn": 128, "context": 16, "dropout": 0}


class Ran(NamedTuple):
    events: list[Event]
    record: bytes

    def of(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["kind"] == kind]

    @property
    def losses(self) -> list[float]:
        return [event["loss"] for event in self.of("step")]

    @property
    def validation_losses(self) -> list[float]:
        return [event["loss"] for event in self.of("validation")]


class Bench:
    def __init__(self, folder: Path, gpu: bool, python: str) -> None:
        self.gpu, self._folder, self._python = gpu, folder, python
        self.warm_up, self.steps = (20, 150) if gpu else (2, 7)
        self.corpus = _learnable_corpus(folder, *((20_000_000, 600) if gpu else (20_000, 6)))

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

    def run(
        self,
        job: TrainJob | ConvertJob,
        program: tuple[str, ...] = ENGINE,
        inputs: Mapping[str, bytes] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> Ran:
        """Run it as a cluster would, in a folder of its own that holds its settings and other `inputs`."""
        own = Path(tempfile.mkdtemp(dir=self._folder))
        for name, content in {SETTINGS_FILE: job.model_dump_json().encode(), **(inputs or {})}.items():
            (own / name).write_bytes(content)
        argv = [self._python, "-m", *program, "--settings", SETTINGS_FILE]
        path = os.pathsep.join([str(_PROJECT), *map(os.path.abspath, _python_path())])
        env = {RECORDS: str(own), ATTEMPT: str(own), "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        env = os.environ | GPU_VARIABLES | env | {"PF_MASTER_PORT": str(_free_port()), **(variables or {})}
        done = subprocess.run(argv, cwd=own, env=env, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(program)} failed:\n{done.stdout[-3000:]}")
        record = (own / "0.json").read_bytes() if (own / "0.json").exists() else b""
        return Ran(list(filter(None, map(parse_event, done.stdout.splitlines()))), record)

    def seconds_a_step(self, ran: Ran, after: int = 0) -> float:
        """By the clock, with all that happens between steps, from the end of step `after` or the warm-up."""
        steps = ran.of("step") or ran.of("peer_step")
        first, last = steps[(after or self.warm_up) - 1], steps[-1]
        return float((last["time"] - first["time"]) / (last["step"] - first["step"]))


def largest_difference(losses: list[float], others: list[float]) -> float:
    return max(abs(one - other) for one, other in zip(losses, others, strict=True))


def _python_path() -> list[str]:
    return [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _learnable_corpus(folder: Path, count: int, document_length: int) -> Corpus:
    """Each token is a little above the last, and end tokens come `document_length` apart on average."""
    prefix, random = str(folder / "tokens"), np.random.default_rng(0)
    tokens = random.integers(1, 4, count).cumsum() % _VOCABULARY
    tokens[random.integers(count, size=count // document_length)] = _VOCABULARY - 1
    with write_indexed(prefix, _VOCABULARY) as writer:
        writer.add(tokens, np.array([count]))
    sizes = {"shard_tokens": [count], "tokens": count, "documents": 1}
    vocabulary = {"tokenizer_dir": "", "vocab_size": _VOCABULARY, "eod_id": _VOCABULARY - 1}
    return Corpus.model_validate({"fingerprint": "benchmark", "prefixes": [prefix], **sizes, **vocabulary})
