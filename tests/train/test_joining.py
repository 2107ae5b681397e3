"""What it costs a rank to join a job, which must not grow with the job: sockets, files and log lines."""

import json
import os
import resource
import subprocess
import sys

import pytest

from jobs.contract.errors import Mistake
from jobs.train import transport
from jobs.train.node import require_open_files
from tests.conftest import free_port
from tests.train.samples import make_job

RANKS = 16
# The default group is a fake one, as NCCL's is on GPUs: neither opens a socket of gloo's.
JOINING = """
import json, os, sys, warnings
from pathlib import Path
import psutil, torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.testing._internal.distributed import fake_pg
from jobs.contract.train import TrainJob
from jobs.train.world import join

job, size, port = TrainJob.model_validate_json(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])

def peers():
    sockets = [each for each in psutil.Process().net_connections() if each.status == "ESTABLISHED"]
    return sum(port not in (each.laddr.port, each.raddr.port) for each in sockets)

def take_part(rank):
    store = dist.TCPStore("127.0.0.1", port, size, is_master=rank == 0)
    dist.init_process_group("fake", store=store, rank=rank, world_size=size)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        warnings.simplefilter("ignore", UserWarning)
        world = join(job)
    seen = {"joined": peers()}
    state = {f"weight {rank}": torch.full([4], rank)}
    dcp.async_save(state, checkpoint_id=job.folder, process_group=world.side_group).result()
    state = {f"weight {size - 1 - rank}": torch.zeros(4, dtype=torch.int64)}
    dcp.load(state, checkpoint_id=job.folder, process_group=world.side_group)
    assert [each.tolist() for each in state.values()] == [[size - 1 - rank] * 4]
    assert (world.gather(rank), world.from_leader(rank)) == (list(range(size)), 0)
    everyone = world.gather(seen | {"saved": peers()})
    if world.leads:
        print(json.dumps(everyone), flush=True)
    dist.barrier(world.side_group)

workers = []
for rank in range(size):
    if not (worker := os.fork()):
        take_part(rank)
        os._exit(0)
    workers.append(worker)
sys.exit(any([os.waitpid(worker, 0)[1] for worker in workers]))
"""


@pytest.mark.slow
def test_only_rank_0_connects_to_all_and_a_save_connects_no_more(tmp_path, corpus):
    job = make_job(tmp_path, corpus, startup_timeout=120, save_timeout=120)
    argv = [sys.executable, "-c", JOINING, job.model_dump_json(), str(RANKS), str(free_port())]
    done = subprocess.run(argv, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [line] = done.stdout.splitlines()
    leader, *others = json.loads(line)
    assert leader == {"joined": RANKS - 1, "saved": RANKS - 1}
    # A barrier's partners are 1, 2, 4 and 8 ranks away on either side, and then there is rank 0.
    assert all(each["joined"] == each["saved"] <= 8 for each in others), others


def test_a_node_raises_its_limit_on_open_files_for_its_workers(tmp_path):
    script = """
import os, resource
from jobs.contract.placement import Placement
from jobs.train.launch import prepare_node
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
prepare_node(Placement(), gpus=False)
os.system("ulimit -n")
"""
    env = os.environ | {"TMPDIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == b"1000\n"


def test_a_job_that_the_hard_limit_cant_hold_is_refused_with_the_fix(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 1024))
    require_open_files(256)
    with pytest.raises(Mistake, match=r"1,024 processes need over 2,048 open files.*ulimit -Hn"):
        require_open_files(1024)


def test_a_rank_lists_only_its_own_nodes_nccl_logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for node in range(20):
        monkeypatch.setattr(os, "environ", {"PF_NODE": f"gpu-{node}", "PF_NODES": "20"})
        transport.log_to_files()
        for process in "12":
            with open(os.environ["NCCL_DEBUG_FILE"].replace("%p", process), "w") as log:
                log.write(f"NCCL INFO Using network {'IB' if node == 19 else 'Socket'}")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.extend(os.listdir(folder)) or scandir(folder))
    assert transport.network() == "IB"
    assert len(listed) == 2
