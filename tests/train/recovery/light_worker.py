"""A training program with the real agent, launcher and watchdog, whose ranks need no torch.

After each step, a rank does what the file `order-<round>-<rank>` beside the attempt's folder says.
"""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from jobs.contract import pace, program
from jobs.contract.atomic import write_atomically
from jobs.contract.events import emit
from jobs.contract.placement import Placement
from jobs.contract.rounds import InPlace
from jobs.contract.train_settings import TrainSettings
from jobs.train import launch
from jobs.train.recovery import agent, hang_dumps, rendezvous_store, watchdog

TIMEOUT = (
    "[E ProcessGroupNCCL.cpp:1899] Process group watchdog thread terminated with exception: "
    "NCCL error: remote process exited or there was a network error"
)
OWN_ERROR = (
    "[E ProcessGroupNCCL.cpp:1899] Process group watchdog thread terminated with exception: "
    "CUDA error: unspecified launch failure"
)
ORDERS = Path.cwd().parent


def record(enqueued):
    """Stands in for NCCL's flight recorder, in which the 7th collective is the last that has completed."""
    entry = {"pg_id": 0, "process_group": ["0", ""], "is_p2p": False, "collective_seq_id": enqueued}
    numbers = {"started": -1, "enqueued": enqueued, "completed": 7}
    status = {f"last_{state}_collective": number for state, number in numbers.items()}
    trace = json.dumps({"entries": [entry], "pg_status": {"0": status}})
    sys.modules["torch._C._distributed_c10d"] = SimpleNamespace(_dump_nccl_trace_json=lambda: trace)


def abort(words=""):
    print(words, flush=True)
    os.abort()


def stall(enqueued, rank):
    record(enqueued)
    while not (ORDERS / f"abort-{rank}").exists():
        time.sleep(0.05)
    abort()


def save(rank):
    try:
        write_atomically(Path("checkpoint"), b"weights")
    except OSError:
        (ORDERS / f"failed-{rank}").touch()
        raise


def load_tokens():
    """Waits in a file that the watchdog knows as one that reads the disk."""
    exec(compile("while (ORDERS / 'slow').exists(): time.sleep(0.05)", "/jobs/batches.py", "exec"))


def train():
    rank, number = int(os.environ["RANK"]), Placement().round
    actions = {
        "stop": lambda: stall(7, rank),
        "wait": lambda: stall(8, rank),
        "abort": abort,
        "abort for a peer": lambda: abort(TIMEOUT),
        "abort for its GPU": lambda: abort(OWN_ERROR),
        "save": lambda: save(rank),
        "load": load_tokens,
    }
    with watchdog.Watchdog(TrainSettings(hang_timeout="auto"), rank == 0, rank) as dog:
        step = 0
        while not (ORDERS / f"finish-{number}").exists():
            time.sleep(0.05)
            emit("step", step=(step := step + 1), loss=1.0)
            dog.beat()
            dog.step_took(0.05, gpus=False)
            if step > 3 and (order := ORDERS / f"order-{number}-{rank}").exists():
                actions[order.read_text()]()


def main():
    pace._LEAST_ON_CPUS = float(os.environ.get("LEAST_ALLOWANCE", 600))
    rendezvous_store._TRIES = int(os.environ.get("TRIES", rendezvous_store._TRIES))
    watchdog._LOOK_SECONDS, agent._DRAIN_SECONDS = 0.5, 0.5
    hang_dumps._IN_MEMORY = str(ORDERS / "dumps")
    if "RANK" in os.environ:
        program.run(train)
    elif sys.argv[1] == "torchrun":
        program.run(lambda: launch.torchrun(Placement(), 1, ["-m", "tests.train.recovery.light_worker"]))
    else:
        settings = InPlace(files={int(sys.argv[1]): "none"}, outlives_nodes=True)
        agent.stand_by(settings, lambda: None)
        program.run(train)


if __name__ == "__main__":
    main()
