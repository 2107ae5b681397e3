"""The script engine's program, run once on each node."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause
from jobs.contract.placement import ATTEMPT, Placement
from jobs.contract.script import PLACEHOLDER, SCRIPT_FOLDER, Progress, Reading
from jobs.contract.train import TrainedModel, TrainJob
from jobs.train.data.local_shards import with_local_shards
from jobs.train.engines.script.adopt import adopt
from jobs.train.engines.script.follow import Follower
from jobs.train.engines.script.torchrun import MODULE
from jobs.train.engines.supervised import Supervised
from jobs.train.launch import prepare_node, run_and_exit
from jobs.train.recovery.watchdog import Watchdog


def pretrain(job: TrainJob) -> TrainedModel | None:
    """Run a torchrun program to its end, and take what it leaves."""
    placement = Placement()
    prepare_node(placement, job.gpus)
    script = _start(with_local_shards(job))
    signal.signal(signal.SIGTERM, lambda number, frame: script.stop())
    progress, relay = (
        Progress(job.settings.script.progress),
        Path(os.environ.get(ATTEMPT, "."), f"steps-{placement.round}.jsonl"),
    )
    if placement.node_rank:
        for lines in script.lines():
            # Megatron prints on its last rank.
            if placement.node_rank == placement.nodes - 1:
                _send(relay, list(filter(None, map(progress.read, lines))))
        _require_success(script)
        return None
    with Watchdog(job.settings, leads=True) as watchdog:
        follower, relayed = Follower(job, watchdog), _received(relay)
        for lines in script.lines():
            for reading in (*map(progress.read, lines), *next(relayed)):
                follower.take(reading)
            follower.keep_up()
        follower.keep_up(at_once=True)
        _require_success(script)
        if not follower.is_finite:
            raise Mistake("The script ended with a loss that is no finite number.")
        watchdog.expect("saving")
        trained = TrainedModel.at(adopt(job, follower.standing), job.recipe)
    return trained.model_copy(update={"tokens_seen": 0}).measured()


def _start(job: TrainJob) -> Supervised:
    (folder := Path(job.folder, SCRIPT_FOLDER)).mkdir(exist_ok=True)
    Path("work").mkdir(exist_ok=True)
    for name in Path("executables").read_text().splitlines():
        Path("work", name).chmod(0o755)
    values = {
        "checkpoints": str(folder),
        "data": " ".join(job.corpus.prefixes),
        "tokenizer": job.corpus.tokenizer_dir,
        "max_steps": str(job.recipe.max_steps),
        "init_from": job.first_weights.folder if job.first_weights else "",
    }
    arguments = []
    for word in job.settings.script.run:
        arguments += (
            job.corpus.prefixes
            if word == "{data}"
            else [PLACEHOLDER.sub(lambda found: values[found[1]], word)]
        )
    data = Path(f"data-{Placement().node_rank}.json").absolute()
    data.write_text(json.dumps(_describe_data(job), indent=1))
    variables = {"PF_CHECKPOINTS": str(folder), "PF_TOKENIZER": values["tokenizer"], "PF_DATA": str(data)}
    return Supervised(
        "The script", ["-m", MODULE, str(job.settings.processes_per_node), *arguments], variables
    )


def _describe_data(job: TrainJob) -> list[dict[str, object]]:
    from jobs.data.indexed import read_index
    from jobs.train.data.sequences import token_ranges

    shards: list[dict[str, object]] = [
        {"prefix": prefix, "dtype": read_index(prefix).dtype.name, "train_tokens": stop}
        for prefix, _, stop in token_ranges(job.corpus, job.recipe.split, "train")
    ]
    names = [part.name for part in job.corpus.parts for _ in range(part.shards)]
    for shard, name, weight in zip(shards, names, job.settings.weights, strict=False):
        shard |= {"corpus": name, "weight": weight}
    return shards


def _require_success(script: Supervised) -> None:
    # Many trainers save and exit with 0 when they are told to stop.
    if script.stopped:
        raise TransientError("It was told to stop.", Cause.PREEMPTED)
    if script.wait() == os.EX_TEMPFAIL:
        # Its launcher has said why.
        sys.exit(os.EX_TEMPFAIL)
    script.raise_if_failed()


def _send(relay: Path, readings: list[Reading]) -> None:
    if readings:
        with relay.open("a") as file:
            file.writelines(json.dumps(reading) + "\n" for reading in readings)


def _received(relay: Path) -> Iterator[list[Reading]]:
    """Gives those that have come since it was last asked."""
    position = 0
    while True:
        lines = []
        if relay.exists():
            # Opened each time, which is when NFS looks for more.
            with relay.open("rb") as file:
                file.seek(position)
                lines = [line for line in file if line.endswith(b"\n")]
        position += sum(map(len, lines))
        yield [Reading(*json.loads(line)) for line in lines]


if __name__ == "__main__":
    run_and_exit(TrainJob, pretrain)
