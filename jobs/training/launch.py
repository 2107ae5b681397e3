"""Start a node's training processes. Imports no transformers, and torch only to run torchrun."""

import ctypes
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from jobs.contract import program
from jobs.contract.errors import PassingFault
from jobs.contract.placement import Placement
from jobs.contract.records import Record
from jobs.training import transport
from jobs.training.caches import use_own_kernel_cache
from jobs.training.failures import explained_failures
from jobs.training.whereabouts import record_collectives

_WORKERS = "PF_WORKERS"
"""A folder on the node, in which each worker leaves its process id."""
_PR_SET_PDEATHSIG = 1
_RENDEZVOUS_SECONDS = 3600


def run_and_exit(job_type: type[program.S], work: Callable[[program.S], Record | None]) -> NoReturn:
    """As `program.main`, without the orderly exit, which waits for threads that may wait for a lost peer."""
    code = 0
    try:
        program.main(job_type, work)
    except SystemExit as ending:
        code = int(ending.code or 0)
    sys.stdout.flush()
    os._exit(code)


def become_worker(module: str, processes: int, gpus: bool) -> bool:
    """True in a process that is to train, with RANK and the rest set. False once all the node's have ended.

    Where the node needs several, this one starts `python -m module` for each, with its own arguments.
    """
    # Not LOCAL_RANK, which enroot sets in every container of PyTorch's.
    if "TORCHELASTIC_RUN_ID" in os.environ:
        report_to_launcher()
        return True
    placement = Placement()
    prepare_node(placement, gpus)
    # NCCL aborts its process when a peer is lost, so with GPUs someone must be left to say what happened.
    if processes > 1 or gpus:
        torchrun(placement, processes, ["-m", module, *sys.argv[1:]])
        return False
    os.environ.update(
        RANK=str(placement.node_rank),
        WORLD_SIZE=str(placement.nodes),
        LOCAL_RANK="0",
        LOCAL_WORLD_SIZE="1",
        MASTER_ADDR=placement.master_addr,
        MASTER_PORT=str(placement.master_port),
    )
    return True


def prepare_node(placement: Placement, gpus: bool) -> None:
    use_own_kernel_cache()
    if gpus:
        transport.log_to_files()
        record_collectives()
    if placement.master_addr == "127.0.0.1" and sys.platform == "linux":
        # Otherwise gloo listens on whatever the host's name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def report_to_launcher() -> None:
    if folder := os.environ.get(_WORKERS):
        Path(folder, str(os.getpid())).touch()
        # torchrun gives each worker a session of its own, where it would outlive a killed job.
        die_with_parent()


def torchrun(placement: Placement, processes: int, worker: Sequence[str]) -> None:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    options = {
        "nnodes": placement.nodes,
        "node-rank": placement.node_rank,
        "nproc-per-node": processes,
        "rdzv-backend": "static",
        "rdzv-endpoint": f"{placement.master_addr}:{placement.master_port}",
        # torchrun's own 15 minutes is less than a node may take to pull its image.
        "rdzv-conf": f"timeout={_RENDEZVOUS_SECONDS}",
        "max-restarts": 0,
    }
    arguments = parse_args([*(f"--{name}={value}" for name, value in options.items()), *worker])
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, placement.cpus // processes)))
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
    # On the main thread torchrun would take SIGTERM itself, and kill its workers 30 s into their save.
    with tempfile.TemporaryDirectory() as workers, ThreadPoolExecutor(1) as thread, explained_failures():
        os.environ[_WORKERS] = workers
        signal.signal(signal.SIGTERM, lambda number, frame: _pass_on(workers))
        try:
            thread.submit(run, arguments).result()
        except ChildFailedError as error:
            transport.show_warnings()
            failure = error.get_first_failure()[1]
            if failure.exitcode > 0:
                # The worker has said why.
                sys.exit(failure.exitcode)
            name = signal.Signals(-failure.exitcode).name
            hint = " The node may be short of memory." if name == "SIGKILL" else ""
            message = f"Process {failure.local_rank} of {placement.node} was ended by {name}.{hint}"
            if name == "SIGALRM":
                raise PassingFault(message, "hang") from None
            raise PassingFault(message, "killed", culprit=placement.node) from None


def _pass_on(workers: str) -> None:
    if not (ids := os.listdir(workers)):
        os._exit(128 + signal.SIGTERM)
    for process in ids:
        with suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGTERM)
