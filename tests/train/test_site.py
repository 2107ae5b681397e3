"""What a training job makes of its node: caches, the driver, NCCL's network and a local disk."""

import os
import shutil
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import yaml

from jobs import environment
from jobs.contract.errors import Mistake, TransientError
from jobs.train import node, transport
from jobs.train.data import local_shards
from jobs.train.data.local_shards import with_local_shards
from jobs.train.engines.nemo.v1 import NEMO1_CONFIG, _config_folder
from tests.train.samples import events_in, make_job

CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


@pytest.fixture(autouse=True)
def on_a_node(tmp_path, monkeypatch):
    kept = {name: value for name, value in os.environ.items() if name not in CACHES}
    monkeypatch.setattr(os, "environ", kept | {"PF_NODE": "gpu-1", "PF_NODES": "2"})
    monkeypatch.chdir(tmp_path)


def test_kernels_are_cached_in_a_writable_folder_of_the_nodes_own(tmp_path, monkeypatch):
    os.environ |= {"TMPDIR": "/proc", "TRITON_CACHE_DIR": "/mine"}
    monkeypatch.setattr(node, "_CACHE_PLACES", ("/sys", str(tmp_path)))
    node.use_own_kernel_cache()
    home = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).parent
    assert (home.parent, home.is_dir(), home.name.endswith("gpu-1")) == (tmp_path, True, True)
    assert os.environ["TRITON_CACHE_DIR"] == "/mine"


COMPILING = """
from jobs.train import node
node.use_own_kernel_cache()
import torch
node.take_shared_kernels()
torch.compile(lambda x: x.sin() * 2)(torch.ones(8))
node.share_kernels()
print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_a_spare_finds_the_kernels_that_rank_0_compiled(tmp_path):
    def cache_hits(node):
        env = os.environ | {"PF_NODE": node, "TMPDIR": str(tmp_path)}
        return int(subprocess.check_output([sys.executable, "-c", COMPILING], env=env))

    assert [cache_hits("first"), cache_hits("spare")] == [0, 1]


def nccl_logs(network):
    transport.log_to_files()
    assert os.environ["NCCL_DEBUG"] == "INFO"
    lines = [f"host:7:9 [0] NCCL INFO Using network {network}", "host:7:9 [0] misc.cc:1 NCCL WARN No device"]
    Path(os.environ["NCCL_DEBUG_FILE"].replace("%p", "7")).write_text("\n".join(lines))


@pytest.mark.parametrize(("network", "fix"), [("AWS Libfabric", "Add EFA."), ("Socket", "")])
def test_the_transport_is_reported(capsys, network, fix):
    nccl_logs(network)
    transport.report(fix, leads=True)
    transport.show_warnings()
    output = capsys.readouterr().out
    assert events_in(output, "transport")[0]["network"] == network
    assert "NCCL WARN No device" in output


def test_sockets_on_a_fast_network_stop_with_the_fix():
    nccl_logs("Socket")
    with pytest.raises(Mistake, match=r"(?s)TCP sockets on gpu-1.*Add EFA\..*train\.allow_sockets"):
        transport.report("Add EFA.", leads=False)


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    (tmp_path / "version").write_text(
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.183.06  Wed Jun 26\n"
    )
    monkeypatch.setattr("jobs.contract.placement._DRIVER", tmp_path / "version")


@pytest.mark.usefixtures("old_driver")
def test_a_venv_gets_a_torch_that_the_driver_runs(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(environment, "_run", lambda command, *more: asked.extend(command))
    environment.venv(tmp_path, ["torch>=2.8,<3"])
    assert asked[-2:] == ["torch>=2.8,<3", "torch<2.11"]


@pytest.mark.slow
@pytest.mark.usefixtures("old_driver")
def test_a_driver_that_is_too_old_for_torch_is_explained(monkeypatch):
    import torch

    from jobs.train.node import require_gpus

    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", refuse)
    with pytest.raises(Mistake, match=r"gpu-1 \(535\.183\.06\).*CUDA 13\.0 and needs 580"):
        require_gpus(8)


@pytest.fixture
def job(tmp_path, corpus):
    return make_job(tmp_path / "run", corpus).model_copy(update={"local_disk": f"{tmp_path}/disk/{{node}}"})


def copies(job):
    return [Path(path) for path in with_local_shards(job).corpus.paths()]


def test_shards_are_copied_once_and_again_when_damaged(job, tmp_path):
    first = copies(job)
    assert [path.read_bytes() for path in first] == [Path(path).read_bytes() for path in job.corpus.paths()]
    assert all(path.is_relative_to(tmp_path / "disk/gpu-1") for path in first)
    times = [path.stat().st_mtime_ns for path in first]
    whole = first[2].read_bytes()
    first[2].write_bytes(whole[::-1])
    assert [path.stat().st_mtime_ns == time for path, time in zip(copies(job), times, strict=True)] == [
        1,
        1,
        0,
        1,
    ]
    assert first[2].read_bytes() == whole


def test_a_copy_that_reads_back_wrong_is_never_used(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(local_shards, "checksum", lambda path: (0, 0))
        with pytest.raises(TransientError, match="disk of gpu-1"):
            copies(job)
    assert not list(Path().glob("disk/**/*.checked"))


def test_room_is_made_from_corpora_that_no_job_reads(job, monkeypatch):
    read = copies(job)[0].parent
    (unread := read.with_name("unread")).mkdir()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(10))
    other = job.model_copy(update={"corpus": job.corpus.model_copy(update={"fingerprint": "other"})})
    with pytest.raises(Mistake, match=r"local_disk: the tokens need .* on gpu-1"):
        copies(other)
    assert (read.exists(), unread.exists()) == (True, False)


def test_nemo1_is_given_the_copies_of_the_shards_that_it_reads(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blend = [each for prefix in job.corpus.prefixes for each in (0.5, prefix)]
    Path(NEMO1_CONFIG).write_text(yaml.safe_dump({"model": {"data": {"data_prefix": blend}}}))
    config = yaml.safe_load((_config_folder(job) / NEMO1_CONFIG).read_text())
    assert (
        config["model"]["data"]["data_prefix"][1::2] == with_local_shards(job).corpus.prefixes != blend[1::2]
    )
