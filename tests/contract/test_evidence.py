"""Errors' words, the ranks of a hung job, and spikes of the loss."""

import random

import pytest

from jobs.contract.hangs import HangDump, find_stopped
from jobs.contract.spikes import LossTrend
from jobs.contract.symptoms import symptom_of

WORDS = {
    ("node", "gpu_error"): [
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized",
        "[rank9]:[E ProcessGroupNCCL.cpp:1515] watchdog terminated: CUDA error: unspecified launch failure",
        "CUDA error: CUDA-capable device(s) is/are busy or unavailable",
        "Unable to determine the device handle for GPU0000:4F:00.0: Unknown Error",
        "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`",
        "ncclUnhandledCudaError: Cuda failure 999 'unknown error'",
    ],
    ("node", "container"): [
        "slurmstepd: error: pyxis: nvidia-container-cli: detection error: nvml error: unknown error",
        "error running prestart hook #0: nvidia-container-cli: initialization error",
    ],
    ("node", "kernel_cache"): [
        "FileNotFoundError: [Errno 2] No such file or directory: '/home/me/.triton/cache/AB/add.json'",
        "OSError: [Errno 16] Device or resource busy: '/tmp/torchinductor_me/triton/0/.nfs01'",
        "ImportError: /root/.triton/cache/X/utils.so: cannot open shared object file: No such file",
    ],
    ("node", "mount"): [
        "OSError: [Errno 19] No such device: '/fsx/tokens/00001.bin'",
        "BrokenPipeError: [Errno 108] Cannot send after transport endpoint shutdown",
        "OSError: [Errno 116] Stale file handle",
        "Fatal Python error: Bus error",
    ],
    ("node", "network_device"): ["NCCL WARN NET/IB : mlx5_3:1 Got async event : port error"],
    ("peer", "peer_lost"): [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.",
        "CUDA out of memory. Tried to allocate 4194304.00 GiB.",
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)",
        "[gloo/transport/tcp/pair.cc:547] Connection closed by peer",
    ],
    ("user", "out_of_memory"): [
        "CUDA out of memory. Tried to allocate 96.00 GiB.",
        "NCCL error: unhandled cuda error\nCuda failure 2 'out of memory'",
    ],
    ("user", "disk_full"): [
        "OSError: [Errno 122] Disk quota exceeded",
        "[Errno 28] No space left on device: '/fsx/a'",
    ],
    ("user", "error"): ["/tmp/triton/main.c:5:10: fatal error: Python.h: No such file or directory"],
    ("unknown", "error"): ["RuntimeError: CUDA error: device-side assert triggered"],
    None: ["KeyError: 'text'", "FileNotFoundError: No such file or directory: '/fsx/a.bin'", "x" * 10**6],
}


@pytest.mark.parametrize("kind", WORDS, ids=str)
def test_the_kind_of_an_errors_words(kind):
    for words in WORDS[kind]:
        assert ((found := symptom_of(words)) and found[:2]) == kind, words


def rank(number, stack="torch/distributed/distributed_c10d.py:1 in all_reduce", **groups):
    return HangDump(rank=number, node=f"n{number // 2}", stack=["main", stack], groups=groups)


NODES, WAITS, BEHIND = ["n0", "n1"], (-1, 8, 7), (-1, 7, 7)


@pytest.mark.parametrize(
    ("reports", "account"),
    [
        ([rank(0), rank(1), rank(2)], "Rank 3 on n1 doesn't answer"),
        (
            [rank(0), rank(1, "read.py:7 in load"), rank(2), rank(3)],
            "Rank 1 on n0 stopped at read.py:7 in load",
        ),
        # Rank 2 waits for 3 within its node, and so is late for 0 as well.
        (
            [
                rank(0, dp0=WAITS),
                rank(1, dp1=WAITS),
                rank(2, dp0=BEHIND, tp=WAITS),
                rank(3, dp1=BEHIND, tp=BEHIND),
            ],
            "Rank 3 on n1 stopped",
        ),
        # A GPU has hung, and its process has enqueued as much as any.
        ([rank(n, all=(7 if n == 0 else 8, 20, 7)) for n in range(4)], "Rank 0 on n0 stopped"),
        ([rank(n, all=(8, 20, 7)) for n in range(4)], None),
        ([rank(n, "read.py:7 in load") for n in range(4)], None),
        ([rank(0, "read.py:7 in load"), rank(1, "read.py:7 in load")], None),
        ([rank(0), rank(2)], None),
        ([], None),
    ],
)
def test_the_rank_that_stopped_is_named_and_not_those_that_wait(reports, account):
    stopped = find_stopped(reports, NODES, 2)
    assert stopped is None if account is None else stopped.account.startswith(account)


def longest_spike(rise, seed):
    chance, trend, longest = random.Random(seed), LossTrend(), 0
    for step in range(1, 3000):
        trend.add(step, 2 + 9 * step**-0.4 + chance.gauss(0, 0.04) + rise(step))
        longest = max(longest, trend.steps_high(step))
    return longest


@pytest.mark.parametrize("seed", range(5))
def test_only_a_loss_that_stays_up_is_a_lasting_spike(seed):
    assert longest_spike(lambda step: 0, seed) == 0
    assert longest_spike(lambda step: 5 * (step % 500 < 3), seed) == 3
    assert longest_spike(lambda step: 1.0 * (1000 <= step < 1200), seed) == 200
