"""The torch probe, really run on gloo."""

import os
import subprocess
import sys

import pytest

from jobs.validate import nccl
from tests.conftest import free_port

pytestmark = pytest.mark.slow

# One rank's memory flips a value after each all_reduce of one middle size.
CORRUPTING = """
import torch.distributed as dist
from jobs.validate import probe

def all_reduce(tensor, real=dist.all_reduce):
    real(tensor)
    if tensor.numel() == 1024:
        tensor[700] += 1

dist.all_reduce = all_reduce
probe.main()
"""


def test_three_ranks_report_bus_bandwidth_and_one_rank_s_wrong_values():
    port = free_port()
    ranks = []
    for rank, program in enumerate(
        [["-m", "jobs.validate.probe"], ["-m", "jobs.health.probe"], ["-c", CORRUPTING]]
    ):
        place = {"PF_NODES": 3, "PF_NODE_RANK": rank, "PF_NODE": f"n{rank}", "PF_MASTER_PORT": port}
        env = os.environ | {name: str(value) for name, value in place.items()} | {"OMP_NUM_THREADS": "1"}
        argv = [sys.executable, *program, "-b", "1024", "-e", str(2**20), "-f", "4", "-n", "2"]
        ranks.append(subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True))
    logs = [process.communicate(timeout=600)[0] for process in ranks]

    found = nccl.read("".join(logs))
    assert (found.verdict, found.wrong, found.largest_size_bytes) == ("fail", 2, 2**20)
    assert found.hosts == {"n0": 1, "n1": 1, "n2": 1}
    assert [process.returncode for process in ranks] == [1, 1, 1]
    microseconds = float(logs[0].splitlines()[-3].split()[5])
    assert found.busbw_at_largest == pytest.approx(2**20 / microseconds / 1000 * 4 / 3, abs=2e-4, rel=1e-3)
