"""The part `agent`: a worker is killed under the node's agent, and its successor goes on from a snapshot."""

from importlib.resources import files
from statistics import median

from benchmarks.gpu_check.bench import (
    RESUME_TOLERANCE,
    SETTINGS_FILE,
    SHORT_RUN,
    Bench,
    Ran,
    Result,
    largest_difference,
)
from benchmarks.gpu_check.killed_worker import KILLED_STEP, SNAPSHOT_EVERY
from jobs.contract.rounds import CHECK_SCRIPT, IN_PLACE, InPlace

_IN_PLACE_FILE = "in-place.json"


def agent(bench: Bench) -> Result:
    """Both workers must be forked warm, copy to pinned memory, and give an unbroken run's losses."""
    unbroken = bench.run(bench.job("llama/180m", **SHORT_RUN, precision="bf16"))
    ran = _run_under_agent(bench)
    steps, snapshots = ran.of("step"), ran.of("snapshot_taken")
    restarted = [step for step in steps if step.get("round")]
    difference = largest_difference(ran.losses, [unbroken.losses[step["step"] - 1] for step in steps])
    warm = [worker["is_warm"] for worker in ran.of("worker_started")]
    is_pinned = all(each["is_pinned"] for each in snapshots)
    # No checkpoint was due before the kill, so only a snapshot can have held this step.
    resumed = restarted[0]["step"] - 1
    is_restored = resumed == (KILLED_STEP - 1) // SNAPSHOT_EVERY * SNAPSHOT_EVERY
    return {
        "workers_warm": warm,
        "notes": [note["text"] for note in ran.of("note")],
        "snapshots_pinned": is_pinned,
        "snapshot_gb_a_second": median(each["bytes"] / each["seconds"] / 1e9 for each in snapshots),
        "resumed_from_step": resumed,
        "seconds_from_kill_to_step": restarted[0]["time"] - ran.of("worker_killed")[0]["time"],
        "restarted_against_unbroken": difference,
        "met": warm == [True, True]
        and is_pinned == bench.gpu
        and is_restored
        and difference < RESUME_TOLERANCE,
    }


def _run_under_agent(bench: Bench) -> Ran:
    job = bench.job("llama/180m", **SHORT_RUN, precision="bf16", snapshot_every=SNAPSHOT_EVERY)
    in_place = InPlace(files={1: SETTINGS_FILE}, gpus=bench.gpu, checks=["gpus"])
    script = files("tasks.validate").joinpath("scripts", CHECK_SCRIPT).read_bytes()
    inputs = {_IN_PLACE_FILE: in_place.encode(), CHECK_SCRIPT: script}
    variables = {IN_PLACE: _IN_PLACE_FILE, "PF_GPUS": str(int(bench.gpu))}
    return bench.run(job, ("benchmarks.gpu_check.killed_worker",), inputs, variables)
