"""The node's script on planted sysfs trees and tools, and the compute test on a CPU."""

import os
import subprocess

import pytest

from blocks.mock.hardware import install_tools
from jobs.health import inventory, passive
from tasks.health.checks import script_job


def node(folder, ports=(), mounts="", **tools):
    """What a node says of itself. `tools` go in front of the simulated ones, which are in `{real}`."""
    path = install_tools(folder / "real")["PATH"]
    usual = {"mlx5_0": ("4: ACTIVE", "400 Gb/sec (4X NDR)"), "mlx5_1": ("1: DOWN", "10 Gb/sec (4X SDR)")}
    files = {"proc/mounts": f"tmpfs /dev/shm tmpfs rw 0 0\nfs:/a {mounts or '/'} lustre rw 0 0\n"}
    for device, values in (usual | dict(ports)).items():
        names = (f"sys/class/infiniband/{device}/ports/1/{name}" for name in ("state", "rate"))
        files |= dict(zip(names, values, strict=True))
    for name, body in tools.items():
        files[f"front/{name.replace('_', '-')}"] = f"#!/bin/sh\n{body.format(real=folder / 'real')}\n"
    for name, text in (files | script_job("node.sh").inputs).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
        (folder / name).chmod(0o755)
    argv = ["sh", "node.sh", "gpus", f"host={folder}", "compute", "simulated-compute"]
    env = os.environ | {"PATH": f"{folder}/front:{path}", "PF_NODE": folder.name}
    return inventory.read(subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True).stdout)


def smi(change):
    return {"nvidia_smi": f'{{real}}/nvidia-smi "$@" | sed "{change}"'}


@pytest.mark.parametrize(
    ("planted", "severity", "words"),
    [
        ({"ports": {"mlx5_0": ("1: DOWN", "10 Gb/sec")}}, "faulty", "port mlx5_0/1 is down"),
        (
            {"ports": {"mlx5_0": ("4: ACTIVE", "200 Gb/sec (2X NDR)")}},
            "faulty",
            "at 200 Gb/s, and others at 400",
        ),
        (smi("s/^3, 16, /3, 8, /"), "faulty", "GPU 3's PCIe link is x8"),
        (smi("3s/25 GB.s/<inactive>/"), "faulty", "GPU 0 has 11 of 12 NVLinks"),
        (smi("2s/0x0*1$/0x0000000000000048/"), "faulty", "GPU 1 is throttled: hardware slowdown, thermal"),
        (smi("2s/0x0*1$/0x0000000000000020/"), "warning", "GPU 1 is hot"),
        (smi("1s/^0, 0$/Yes, No/"), "faulty", "pending row remap"),
        (smi("1s/^0, 0$/0, 1/"), "faulty", "must be replaced"),
        ({"stat": "echo 'stat: cannot read: Stale file handle' >&2; exit 1"}, "faulty", "mount / is stale"),
        ({"stat": "kill -9 $$", "mounts": "/only\\040here"}, "warning", "is stale"),
        ({"df": "echo head; echo '/dev/a 900 900 0 100% /'"}, "misconfigured", "is full"),
        ({"simulated_compute": "{real}/simulated-compute | sed '2s/0$/4/'"}, "faulty", "another answer in 4"),
        (
            {"simulated_compute": "echo 'RuntimeError: CUDA error: unknown error'; exit 1"},
            "faulty",
            "CUDA error",
        ),
        ({"simulated_compute": "echo 'ImportError: no torch'; exit 1"}, "warning", "no torch"),
    ],
)
def test_each_fault_is_found_on_its_node_alone(tmp_path, planted, severity, words):
    [flaw] = passive.flaws({"a": node(tmp_path / "a"), "b": node(tmp_path / "b", **planted)})
    assert (flaw.node, flaw.severity, words in flaw.text) == ("b", severity, True), flaw


@pytest.mark.parametrize(
    "change", ["s/^\\(.\\), 16, /\\1, 8, /", "s/25 GB.s/<inactive>/", "s/^0, 0$/[N\\/A], [N\\/A]/"]
)
def test_what_all_nodes_have_by_design_is_no_fault(tmp_path, change):
    assert passive.flaws({name: node(tmp_path / name, **smi(change)) for name in "ab"}) == []


@pytest.mark.slow
def test_the_compute_test_gives_the_same_answer_each_time_and_notices_a_flipped_bit(
    preloaded_python, monkeypatch
):
    import torch

    from jobs.health.compute import measure

    argv = [preloaded_python, "-m", "jobs.health.compute"]
    first, second = (
        inventory.read(subprocess.check_output(argv, text=True)).rows["compute"] for _ in range(2)
    )
    assert first[0][2:] == second[0][2:] == [first[0][2], "0"]
    assert float(first[0][1]) > 0

    products, multiply = iter(range(10**9)), torch.Tensor.__matmul__
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: multiply(a, b) + (next(products) == 5))
    assert measure(torch.device("cpu"), torch.eye(8), torch.eye(8), 0.01).endswith(", 1")
