"""Start a node's training processes. Imports no transformers, and torch only to run torchrun."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar

from jobs.bound_store import host_store, host_store_if_first
from jobs.contract import program
from jobs.contract.errors import TransientError
from jobs.contract.failures import Cause
from jobs.contract.placement import FENCE, Placement
from jobs.contract.records import Record
from jobs.contract.rounds import IN_PLACE, InPlace
from jobs.contract.train import TrainJob
from jobs.train import transport
from jobs.train.data.local_shards import with_local_shards
from jobs.train.environment_record import record_environment
from jobs.train.gpu_sampling import start_sampling
from jobs.train.node import raise_open_files_limit, use_own_kernel_cache
from jobs.train.recovery.agent import stand_by
from jobs.train.recovery.failures import explained_failures
from jobs.train.recovery.forks import die_with_parent
from jobs.train.recovery.hang_dumps import NODE_DUMPS, NodeDumps, record_collectives
from jobs.train.recovery.workers import AbortEvidence, failure_of_signal

J = TypeVar("J", bound=TrainJob)
_WORKERS = "PF_WORKERS"
"""A folder on the node, in which each worker leaves its process id."""
_RENDEZVOUS_SECONDS = 3600


def run_and_exit(
    job_type: type[J], work: Callable[[J], Record | None], warm_up: Callable[[J], object] = lambda job: None
) -> NoReturn:
    """As `program.main`, without the orderly exit, which waits for threads that may wait for a lost peer.

    In a job that restarts in place, `warm_up` is called once, and `work` in each worker of each round.
    """
    code = 0
    record_environment()
    try:
        if (path := os.environ.get(IN_PLACE)) and FENCE not in os.environ:
            _stand_by(InPlace.decode(Path(path).read_bytes(), path), job_type, warm_up)
        elif _is_first_on_its_node():
            start_sampling()
        program.main(job_type, work)
    except SystemExit as ending:
        code = int(ending.code or 0)
    sys.stdout.flush()
    os._exit(code)


def _is_first_on_its_node() -> bool:
    was_started_by_ours = FENCE in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    return not was_started_by_ours and os.environ.get("PF_LOCAL_RANK", "0") == "0"


def _stand_by(settings: InPlace, job_type: type[J], warm_up: Callable[[J], object]) -> None:
    def get_ready() -> None:
        job = job_type.model_validate_json(Path(settings.files[max(settings.files)]).read_bytes())
        warm_up(job)
        # A worker tries again, and explains what goes wrong.
        with suppress(Exception):
            with_local_shards(job)

    prepare_node(placement := Placement(), settings.gpus)
    if settings.are_ranks and (settings.workers > 1 or settings.gpus):
        _share_cores(placement, settings.workers)
        # As torchrun sets it.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    stand_by(settings, get_ready)


def _share_cores(placement: Placement, processes: int) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, placement.cpus // processes)))


def become_worker(module: str, processes: int, gpus: bool) -> bool:
    """True in a process that is to train, with RANK and the rest set. False once all the node's have ended.

    Where the node needs several, this one starts `python -m module` for each, with its own arguments.
    """
    # Not LOCAL_RANK, which enroot sets in every container of PyTorch's.
    if "TORCHELASTIC_RUN_ID" in os.environ:
        report_to_launcher()
        host_store_if_first()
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
    host_store_if_first()
    return True


def prepare_node(placement: Placement, gpus: bool) -> None:
    use_own_kernel_cache()
    raise_open_files_limit()
    if gpus:
        transport.log_to_files()
        record_collectives()
    else:
        # Otherwise the kernel takes half of a step's time, to fault in each large tensor page by page.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if placement.master_addr == "127.0.0.1" and sys.platform == "linux":
        # Otherwise gloo listens on whatever the host's name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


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
    if placement.node_rank == 0:
        host_store(placement.master_addr, placement.master_port)
    _share_cores(placement, processes)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
    dumps = NodeDumps()
    os.environ[NODE_DUMPS] = str(dumps.folder)
    # On the main thread torchrun would take SIGTERM itself, and kill its workers 30 s into their save.
    with tempfile.TemporaryDirectory() as workers, ThreadPoolExecutor(1) as thread, explained_failures():
        os.environ[_WORKERS] = workers
        signal.signal(signal.SIGTERM, lambda number, frame: _pass_on(workers))
        try:
            thread.submit(run, arguments).result()
        except ChildFailedError as error:
            (evidence := AbortEvidence()).show_warnings()
            rank, child = error.get_first_failure()
            if child.exitcode > 0:
                # The worker has said why.
                sys.exit(child.exitcode)
            causes = {signal.SIGALRM: Cause.HANG, signal.SIGABRT: evidence.cause(dumps.is_stalled(rank))}
            number = signal.Signals(-child.exitcode)
            failure = failure_of_signal(child.local_rank, number, causes.get(number, Cause.KILLED))
            # torchrun has since waited up to 30 s for the other workers. It cuts its time to whole seconds.
            ended = child.timestamp + 1
            raise TransientError(
                failure.message, failure.cause, culprit=failure.culprit, time=ended
            ) from None
        finally:
            dumps.collect()


def _pass_on(workers: str) -> None:
    if not (ids := os.listdir(workers)):
        os._exit(128 + signal.SIGTERM)
    for process in ids:
        with suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGTERM)
