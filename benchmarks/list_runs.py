"""The round trips of `runs`. The peer is `status` of each run in turn, as a shell loop would do it.

python -m benchmarks.list_runs
"""

import shutil
import tempfile
from pathlib import Path

from benchmarks.instant_cluster import instant_cluster
from benchmarks.round_trips import Study, Trips
from tasks.runs.listing import list_runs
from tasks.runs.status import standing


def measure(folder: Path, count: int) -> tuple[int, int]:
    """Those of `runs`, and those of the peer."""
    study = Study(folder, shards=1)
    study.train(max_steps=10, preemptions=0)
    for number in range(1, count):
        shutil.copytree(study.workdir / "run", study.workdir / f"run-{number}")
    connection = instant_cluster(study.workdir, study.scheduler, trips := Trips()).connect()
    listed = list_runs(connection, str(study.workdir))
    assert [run.step for run in listed] == [10] * count
    ours = trips.count
    for run in listed:
        standing(connection, f"{study.workdir}/{run.name}")
    return ours, trips.count - ours


def main() -> None:
    for count in (20, 200):
        with tempfile.TemporaryDirectory() as folder:
            ours, peer = measure(Path(folder), count)
        print(
            f"{count} runs: {ours} round trips, and {peer:,} for `status` of each ({peer / ours:.0f} times)"
        )


if __name__ == "__main__":
    main()
