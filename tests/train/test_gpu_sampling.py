"""The real nvidia-ml-py, over a stand-in for NVIDIA's library."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from jobs.contract.gpus import GpuReading, NodeGpus, overall, still_training
from tasks.reporting.charts import draw
from tasks.train.gpu_views import heat_map
from tests.conftest import unavailable

# Three GPUs, of which the first and the last have fallen off the bus, and none gives its power.
LIBRARY = """
#include <stdio.h>
#define LOST if (gpu == 3) return 15;
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned at, long *gpu) { *gpu = at + 1; return at ? 0 : 15; }
int nvmlDeviceGetUUID(long gpu, char *name, unsigned size) { sprintf(name, "GPU-%ldabc", gpu); return 0; }
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *use) { LOST use[0] = 90 + gpu; return 0; }
int nvmlDeviceGetMemoryInfo(long gpu, long *memory) { LOST memory[2] = gpu << 34; return 0; }
int nvmlDeviceGetTemperature(long gpu, int sensor, unsigned *degrees) { LOST *degrees = 60 + gpu; return 0; }
int nvmlDeviceGetPowerUsage(long gpu, unsigned *milliwatts) { return 3; }
"""
NODE = """
import glob, sys, threading, time
from jobs.train.gpu_sampling import start_sampling
start_sampling()
while threading.active_count() > 1 and not glob.glob("gpus/*.json"):
    time.sleep(0.02)
"""


def sample(folder, **variables):
    env = os.environ | {"PF_ATTEMPT": str(folder), "PF_GPUS": "2", "PF_NODE": "gpu-7"} | variables
    env["LD_LIBRARY_PATH"] = str(folder)
    argv = [sys.executable, "-c", NODE]
    return subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, check=True, timeout=60)


@pytest.mark.parametrize("visible", ["1,2", "GPU-2ab,GPU-3abc"])
def test_a_node_reports_its_own_gpus_and_a_lost_one_stops_nothing(tmp_path, visible):
    compiler = shutil.which("gcc") or unavailable("Needs gcc.")
    build = [compiler, "-shared", "-fPIC", "-x", "c", "-o", tmp_path / "libnvidia-ml.so.1", "-"]
    subprocess.run(build, input=LIBRARY, text=True, check=True)
    assert "as under MIG" in sample(tmp_path, CUDA_VISIBLE_DEVICES="MIG-1234").stdout
    assert sample(tmp_path, CUDA_VISIBLE_DEVICES=visible).stderr == ""
    report = NodeGpus(**json.loads((tmp_path / "gpus/gpu-7.json").read_text()))
    assert report.gpus == [GpuReading(index=1, use=92, memory_gib=32, temperature=62), GpuReading(index=2)]
    assert not report.simulated


def test_without_the_library_training_only_says_so(tmp_path):
    (tmp_path / "libnvidia-ml.so.1").touch()
    assert "The GPUs aren't sampled" in sample(tmp_path).stdout


def test_a_large_jobs_map_keeps_its_odd_node_and_drops_a_silent_one():
    def node(number, temperature=60, age=0):
        gpus = [GpuReading(use=90, temperature=60)] * 7 + [
            GpuReading(index=7, use=50, temperature=temperature)
        ]
        return NodeGpus(node=f"<n{number:03}>", time=time.time() - age, gpus=gpus)

    reports = still_training([node(0, 88), node(1, 99, age=3600), *map(node, range(2, 501))])
    assert overall(reports) == {"use": 85, "temperature": 88}
    view = heat_map(reports, "temperature")
    assert (view.title, view.usual) == ("GPU temperature: the 32 least typical of 500 nodes", 60)
    assert ("<n000>", "7", 88) in view.cells
    assert (draw(view).count("hsl(0,"), "<n000>" in draw(view)) == (1, False)
