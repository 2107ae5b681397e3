"""The node's script on planted sysfs trees and tools, and the compute test on a CPU."""

import os
import shutil
import subprocess

import pytest

from blocks.mock.hardware import install_tools
from jobs.validate import inventory, passive
from tasks.validate.checks import script_job

PORT_FILES = ("state", "rate", "counters/link_downed")
STALE = "echo 'stat: cannot read: Stale file handle' >&2; exit 1"


def node(folder, ports=(), mounts="", parts=(), computes=True, **tools):
    """What a node says of itself. `tools` go in front of the simulated ones, which are in `{real}`.

    Its pauses take no time, and leave the file `slept` in its folder.
    """
    tools = {"sleep": "touch slept"} | tools
    path = install_tools(folder / "real")["PATH"]
    usual = {"mlx5_0": ("4: ACTIVE", "400 Gb/sec (4X NDR)"), "mlx5_1": ("1: DOWN", "10 Gb/sec (4X SDR)")}
    files = {"proc/mounts": f"tmpfs /dev/shm tmpfs rw 0 0\nfs:/a {mounts or '/'} lustre rw 0 0\n"}
    for device, values in (usual | dict(ports)).items():
        names = (f"sys/class/infiniband/{device}/ports/1/{name}" for name in PORT_FILES)
        files |= dict(zip(names, values, strict=False))
    for name, body in tools.items():
        files[f"front/{name.replace('_', '-')}"] = f"#!/bin/sh\n{body.format(real=folder / 'real')}\n"
    for name, text in (files | script_job("node.sh").inputs).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
        (folder / name).chmod(0o755)
    argv = ["sh", "node.sh", "gpus", *parts, f"host={folder}", *["compute", "simulated-compute"] * computes]
    env = os.environ | {"PATH": f"{folder}/front:{path}", "PF_NODE": folder.name, "PF_GPUS": "8"}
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
        ({"stat": STALE}, "faulty", "mount / is stale"),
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
    assert not list(tmp_path.glob("*/slept"))


def beside_a_healthy_node(folder, mounts="", **planted):
    """The flaws of a node, as its severities and texts."""
    healthy = node(folder / "a", mounts=mounts, computes=planted.get("computes", True))
    assert not (folder / "a/slept").exists()
    found = passive.flaws({"a": healthy, "b": node(folder / "b", mounts=mounts, **planted)})
    assert {flaw.node for flaw in found} <= {"b"}
    return [(flaw.severity, flaw.text) for flaw in found]


def at_first(planted):
    """The tools misbehave until the node has paused once."""
    real = {"nvidia_smi": "{real}/nvidia-smi", "df": shutil.which("df"), "stat": shutil.which("stat")}
    return {name: f'[ ! -e slept ] || exec {real[name]} "$@"; {body}' for name, body in planted.items()}


@pytest.mark.parametrize(
    "planted",
    [
        smi("s/0x0*1$/0x0000000000000008/"),
        smi("s/^3, 16, /3, 8, /"),
        smi("3s/25 GB.s/<inactive>/"),
        smi("/^GPU-.*-7,/d"),
        {"stat": STALE},
        {"df": "echo head; echo '/dev/a 900 900 0 100% /'"},
    ],
    ids=["clock change", "PCIe", "NVLink", "missing GPU", "mount", "disk"],
)
def test_one_bad_sample_is_no_flaw(tmp_path, planted):
    healthy, other = node(tmp_path / "a"), node(tmp_path / "b", computes=False, **at_first(planted))
    assert (tmp_path / "b/slept").exists()
    assert (passive.flaws({"a": healthy, "b": other}), len(other.gpu_ids)) == ([], 8)


def test_a_slowdown_is_a_fault_if_it_lasts_and_a_warning_if_it_was_brief_and_had_a_reason(tmp_path):
    lasting = beside_a_healthy_node(tmp_path / "1", **smi("2s/0x0*1$/0x0000000000000008/"))
    assert lasting == [("faulty", "GPU 1 is throttled: hardware slowdown")]
    brief = beside_a_healthy_node(tmp_path / "2", **at_first(smi("2s/0x0*1$/0x0000000000000088/")))
    assert brief == [("warning", "GPU 1 was throttled for a moment: hardware slowdown, power brake")]


@pytest.mark.parametrize("port", [("1: DOWN", "10 Gb/sec", "1"), ("2: INIT", "400 Gb/sec")])
def test_a_port_that_is_coming_back_is_waited_for(tmp_path, port):
    comes_up = "cd sys/class/infiniband/mlx5_0/ports/1; echo '4: ACTIVE' >state; echo '400 Gb/sec' >rate"
    assert beside_a_healthy_node(tmp_path, ports={"mlx5_0": port}, sleep=comes_up) == []


def test_an_nvlink_that_sleeps_is_up(tmp_path):
    assert beside_a_healthy_node(tmp_path, **smi("s/25 GB.s/Sleep/")) == []


@pytest.mark.parametrize(
    ("computes", "awake", "severities"), [(False, "", ["warning"]), (True, "", []), (True, "8", ["faulty"])]
)
def test_the_link_of_a_gpu_that_saves_power_is_judged_once_it_has_computed(
    tmp_path, computes, awake, severities
):
    idle, busy = "s/^3, 16, /3, 4, /; s/P0/P8/", f"s/^3, 16, /3, {awake or 16}, /"
    planted = {
        "nvidia_smi": f'edit="{idle}"; [ -e woke ] && edit="{busy}"; {{real}}/nvidia-smi "$@" | sed "$edit"',
        "simulated_compute": "touch woke; {real}/simulated-compute",
    }
    assert [each for each, _ in beside_a_healthy_node(tmp_path, computes=computes, **planted)] == severities


@pytest.mark.parametrize(
    ("uses", "severity"),
    [
        ("", "warning"),
        ("sh*ared $(touch ran)2/data", "warning"),
        ("sh*ared $(touch ran)", "faulty"),
        ("sh*ared $(touch ran)/data/shards", "faulty"),
        ("link/data", "faulty"),
    ],
)
def test_a_stale_mount_is_a_fault_only_if_the_run_uses_it(tmp_path, uses, severity):
    (mount := tmp_path / "sh*ared $(touch ran)").mkdir()
    (tmp_path / "link").symlink_to(mount)
    planted = {
        "mounts": str(mount).replace(" ", "\\040"),
        "parts": [f"uses={tmp_path}/{uses}"],
        "stat": STALE,
    }
    assert [each for each, _ in beside_a_healthy_node(tmp_path, **planted)] == [severity]
    assert not list(tmp_path.glob("*/ran"))


def test_after_a_failure_an_unused_mount_is_not_even_looked_at(tmp_path):
    planted = {"mounts": "/unused", "parts": ["skip-unused"], "stat": f"touch looked; {STALE}"}
    assert beside_a_healthy_node(tmp_path, **planted) == []
    assert not (tmp_path / "b/looked").exists()


def test_a_look_that_cannot_be_killed_does_not_hold_the_checks_up(tmp_path):
    # Like a process that is stuck in the kernel, its child keeps the pipe open after the kill.
    (tmp_path / "b").mkdir()
    os.mkfifo(release := tmp_path / "b/release")
    held = os.open(release, os.O_RDWR)
    try:
        stuck = "exec 3<release; setsid cat <&3 & kill -9 $$"
        [(severity, _)] = beside_a_healthy_node(tmp_path, mounts="/unused", stat=stuck)
    finally:
        os.close(held)
    assert severity == "warning"


@pytest.mark.slow
def test_the_compute_test_gives_the_same_answer_each_time_and_notices_a_flipped_bit(
    preloaded_python, monkeypatch
):
    import torch

    from jobs.validate.compute import measure

    argv = [preloaded_python, "-m", "jobs.health.compute"]
    first, second = (
        inventory.read(subprocess.check_output(argv, text=True)).rows["compute"] for _ in range(2)
    )
    assert first[0][2:] == second[0][2:] == [first[0][2], "0"]
    assert float(first[0][1]) > 0

    products, multiply = iter(range(10**9)), torch.Tensor.__matmul__
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: multiply(a, b) + (next(products) == 5))
    assert measure(torch.device("cpu"), torch.eye(8), torch.eye(8), 0.01).endswith(", 1")
