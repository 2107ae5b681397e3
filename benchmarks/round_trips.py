"""What a large corpus and a long history cost the flow: round trips, time and memory.

    python -m benchmarks.round_trips

A round trip is one operation on the cluster's disk, scheduler or nodes. The peer is the same run at a tenth
of the shards, and after 3 attempts in place of 1,000.
"""

import multiprocessing
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.instant_cluster import InstantScheduler, instant_cluster, make_source
from blocks.local_files import LocalFiles
from flows.pipeline import run_pipeline
from tasks.runtime.ledger import Ledger
from tasks.settings import RunSettings
from tasks.train.attempt_metrics import AttemptMetrics, metrics_path

_DATA = ["download", "extract", "tokenize"]


@dataclass
class Trips:
    """Counts them, and notes the count at each poll and submission of training."""

    count: int = 0
    submissions: list[int] = field(default_factory=list)
    polls: list[int] = field(default_factory=list)

    def __call__(self, name: str, call: Callable[[], Any], arguments: tuple[Any, ...]) -> Any:
        self.count += 1
        if name == "submit" and arguments[0].training:
            self.submissions.append(self.count)
        if name == "poll" and self.submissions:
            self.polls.append(self.count)
        return call()

    @property
    def restart(self) -> int:
        """From the poll that found a job ended to the submission of the last."""
        return self.submissions[-1] - max(poll for poll in self.polls if poll < self.submissions[-1])


class Study:
    def __init__(self, folder: Path, shards: int) -> None:
        self.workdir, self.scheduler = folder / "runs", InstantScheduler()
        self._data = {"source": make_source(folder / "text", shards), "tokenizer": "train", "vocab_size": 300}

    def run(self, stages: list[str], max_steps: int = 10, preemptions: int = 0) -> Trips:
        settings = {"name": "run", "stages": stages, "data": self._data, "train": {"max_steps": max_steps}}
        self.scheduler.preemptions, trips = preemptions, Trips()
        run_pipeline(RunSettings(**settings), instant_cluster(self.workdir, self.scheduler, trips))
        return trips

    def tokenize(self) -> Trips:
        return self.run(_DATA)

    def train(self, max_steps: int, preemptions: int) -> Trips:
        return self.run([*_DATA, "train"], max_steps, preemptions)

    def age(self, attempts: int) -> None:
        """Fill the training ledger with copies of its first attempt, which was preempted."""
        files = LocalFiles(str(self.workdir))
        ledger = Ledger(files, f"{self.workdir}/run/train/ledger")
        (first, outcome), *_ = ledger.history()
        assert outcome
        for number in range(ledger.head().number + 1, attempts + 1):
            job = first.job.model_copy(update={"folder": f"{ledger.folder}/{number:04d}-copy"})
            ledger.close(
                copy := ledger.claim(first.model_copy(update={"number": number, "job": job})), outcome
            )
            files.write(metrics_path(copy), AttemptMetrics(step=1, saved=1).encode())


def measure(shards: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        study, began = Study(Path(folder), shards), time.process_time()
        figures: dict[str, float] = {"round trips of the first tokenizing": study.tokenize().count}
        figures["its seconds in the flow"] = time.process_time() - began - study.scheduler.busy_seconds
        trips = study.train(max_steps=10, preemptions=3)
        figures["round trips before training"] = trips.submissions[0]
        figures["at a restart after 3 attempts"] = trips.restart
        study.age(999)
        figures["at a restart after 1,000 attempts"] = study.train(max_steps=20, preemptions=1).restart
        figures["the report, in kB"] = (study.workdir / "run/report.html").stat().st_size / 1e3
    with tempfile.TemporaryDirectory() as folder:
        study = Study(Path(folder), shards)
        tracemalloc.start()
        study.train(max_steps=10, preemptions=0)
        figures["peak memory up to trained, in MB"] = tracemalloc.get_traced_memory()[1] / 1e6
    return figures


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        small, large = pool.map(measure, (2_700, 27_000), chunksize=1)
    print(f"{'shards':<40}{2_700:>10,}{27_000:>10,}{'ratio':>8}")
    for name in small:
        print(f"{name:<40}{small[name]:>10,.1f}{large[name]:>10,.1f}{large[name] / small[name]:>8.1f}")


if __name__ == "__main__":
    main()
