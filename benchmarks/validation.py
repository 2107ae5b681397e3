"""How long validation takes on a large mock, and how many jobs it submits.

    python -m benchmarks.validation [--nodes 256]

The peer is one job for each pair of a round, as NVIDIA's cluster_validation.sh submits them, on the same
mock. Its jobs are only submitted and awaited: it runs no DCGM and retests nothing.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from blocks.job import JobSpec
from blocks.mock.settings import MockSettings
from tasks.runs.opening import open_run
from tasks.runtime.packages import prepare
from tasks.runtime.stage import context_of
from tasks.settings import RunSettings

_KINDS = ("slow_link", "gpu_memory", "wrong_values", "dcgm_down")


def _validate(folder: Path, nodes: int) -> tuple[float, dict, dict]:
    """The whole command, with Prefect's first start. Returns its seconds, findings and stage state."""
    names = MockSettings(nodes=nodes).node_names()
    bad = sorted(random.Random(0).sample(names, nodes // 16))
    faults = [{"node": node, "kind": _KINDS[number % len(_KINDS)]} for number, node in enumerate(bad)]
    (folder / "cluster.yaml").write_text(yaml.safe_dump({"kind": "mock", "nodes": nodes, "faults": faults}))
    env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    env |= {"PREFECT_HOME": str(folder / "prefect"), "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
    argv = [sys.executable, "-m", "flows.validate", "--cluster", "cluster.yaml", "--json"]
    began = time.monotonic()
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
    seconds, found = time.monotonic() - began, json.loads(done.stdout)
    named = sorted(name for name, node in found.get("nodes", {}).items() if node["verdict"] != "healthy")
    if named != bad:
        sys.exit(f"It named {named}, and not {bad}.\n{done.stderr}")
    return seconds, found, json.loads((folder / "runs/validation/run.json").read_text())["stages"]["validate"]


def _job_for_each_pair(folder: Path, nodes: int) -> float:
    cluster = MockSettings(workdir=str(folder / "peer"), nodes=nodes)
    names = cluster.node_names()
    with open_run(RunSettings(), cluster) as run:
        began, jobs = time.monotonic(), []
        for pair in zip(names[::2], names[1::2], strict=False):
            ledger = run.ledger(f"{run.dir}/{pair[0]}")
            job = prepare(
                context_of(run, "validate"), JobSpec(("all_reduce_perf",), pinned={0: pair}, mpi=True), ledger
            )
            jobs.append(run.dispatcher.start(run.report, ledger, job, 1, records="").job)
            run.scheduler.release(jobs[-1])
        while any(statuses[0].state.live for statuses in run.scheduler.poll(jobs).values()):
            time.sleep(0.1)
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=256)
    nodes = parser.parse_args().nodes
    with tempfile.TemporaryDirectory() as folder:
        seconds, found, stage = _validate(Path(folder), nodes)
    print(f"{nodes} nodes on {os.cpu_count()} cores, {nodes // 16} of them bad and all of those named")
    print(f"the whole command:   {seconds:5.1f} s")
    print(f"the validation:      {stage['seconds']:5.1f} s, {len(stage['jobs'])} submissions", end=" ")
    print(f"for DCGM and {len(found['pairs'])} pairs in {found['rounds']} rounds", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        peer = _job_for_each_pair(Path(folder), nodes)
    print(f"a job for each pair: {peer:5.1f} s, {nodes // 2} submissions for one round", end=" ")
    print(f"({peer / stage['seconds']:.1f} times the validation)")


if __name__ == "__main__":
    main()
