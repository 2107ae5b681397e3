"""The process that workers fork from, beside a GPU whose driver and nvidia-smi are played by the test."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jobs.train.recovery import forks
from tasks.train.stage import train
from tests.conftest import unavailable
from tests.train.recovery.healing import opened
from tests.train.samples import events_in, make_job

TORCHAO = Path(__file__).parents[3] / ".tools/torchao"


def run_script(script, *arguments, path=()):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, Path(__file__).parents[3]]))}
    argv = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def notes_in(output):
    return [event["text"] for event in events_in(output, "note")]


# Asking torch about a card starts CUDA, so the spies stand where it would ask the driver.
BESIDE_AN_H100 = """
import json, sys, types, torch
from jobs.contract.train import TrainJob
from jobs.train.engines.torch import pretrain

asked = []
def spy(name, answer):
    setattr(torch.cuda, name, lambda *arguments: asked.append(name) or answer)

is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: True
torch.cuda.device_count = lambda: 1
spy("_lazy_init", None)
spy("current_device", 0)
spy("get_device_properties", types.SimpleNamespace(major=9, minor=0))
torch.version.cuda = torch.version.cuda or "13.0"

job = TrainJob.model_validate_json(sys.argv[1])
pretrain.warm_up(job)
seen = {"warming up": list(asked), "has the model": "transformers.models.llama.modeling_llama" in sys.modules}
import torchao.prototype.safetensors.safetensors_support
seen["the quantizers"] = list(asked)

torch.cuda.is_available = is_available
from torchao.float8 import convert_to_float8_training
from jobs.train.model.adapters import add_adapters
from jobs.train.model.build import build_on_meta

fp8, lora = (build_on_meta(job.recipe.model, job.vocab_size, 0) for _ in range(2))
convert_to_float8_training(fp8)
add_adapters(lora, job.settings.lora.model_copy(update={"rank": 2}))
seen["layers"] = [type(each.model.layers[0].mlp.up_proj).__module__ for each in (fp8, lora)]
print(json.dumps(seen))
"""


@pytest.mark.slow
def test_torchao_starts_no_cuda_in_the_warm_up_and_still_serves_the_workers(tmp_path, corpus):
    if not TORCHAO.exists():
        unavailable("Needs torchao: run .ci/install-torchao.")
    job = make_job(tmp_path, corpus, precision="fp8")
    output = run_script(BESIDE_AN_H100, job.model_dump_json(), path=[TORCHAO])
    seen = json.loads(output.splitlines()[-1])
    assert (seen["warming up"], seen["has the model"]) == ([], True)
    assert seen["the quantizers"], "the spies missed what transformers would have imported"
    assert seen["layers"] == ["torchao.float8.float8_linear", "peft.tuners.lora.layer"]


# torch's own start of CUDA runs, above a driver that does nothing.
EAGER_IMPORT = """
import importlib, torch
from jobs.train.recovery.warm_start import leaving_cuda_alone, warm

torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: None
torch.cuda._cudart, torch.cuda._queued_calls[:] = object(), []
print(warm(leaving_cuda_alone()(lambda: importlib.import_module("innocent")), gpus=True))
"""


@pytest.mark.slow
def test_the_import_that_starts_cuda_is_named(tmp_path):
    (tmp_path / "innocent.py").write_text("import eager_kernels")
    (tmp_path / "eager_kernels.py").write_text("import torch; torch.cuda.init()")
    output = run_script(EAGER_IMPORT, path=[tmp_path])
    [note] = notes_in(output)
    assert note.startswith("Workers start cold")
    assert "importing eager_kernels started CUDA" in note
    assert output.endswith("False\n")


# Two rounds of one worker, with the agent's end of the pipe. The first worker is killed.
TWO_ROUNDS = """
import os, signal, sys, time, types
from multiprocessing import Pipe
from pathlib import Path
from jobs.train.recovery import forks, warm_start

folder, cuda_init, warm_start._TRIAL_SECONDS = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])

def work(is_warm):
    print("warm" if is_warm else "cold", (folder / "used").read_text().split()[0], flush=True)
    if os.environ["TURN"] == "first":
        # The driver lets go of the memory at the third look.
        (folder / "used").write_text("70000\\n70000\\n3\\n")
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(0)

def warm_up():
    sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(init=lambda: exec(cuda_init)))

if "TURN" in os.environ:
    work(is_warm=False)
os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
ours, theirs = Pipe()
if not os.fork():
    forks.serve(theirs, warm_up, True)
    work(is_warm=True)
assert ours.recv() == forks.READY
for turn, code in (("first", -signal.SIGKILL), ("second", 0)):
    ours.send(forks.Start("settings.json", [{"TURN": turn}]))
    assert ours.recv().code == code
"""


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Gives the file whose lines nvidia-smi reports in turn, as MiB in use. The last one stays."""
    (used := tmp_path / "used").write_text("3\n")
    (program := tmp_path / "nvidia-smi").write_text(
        f'#!/bin/sh\necho "$@" > {tmp_path}/asked\necho "GPU-a, $(head -n 1 {used})"\necho "GPU-b, [N/A]"\n'
        f"[ $(wc -l < {used}) -lt 2 ] || sed -i 1d {used}\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return used


def two_rounds(card, cuda_init, trial_seconds=120):
    output = run_script(TWO_ROUNDS, card.parent, cuda_init, trial_seconds, "settings.json")
    return [line for line in output.splitlines() if not events_in(line, "note")], notes_in(output)


def test_workers_start_warm_and_only_once_the_last_ones_memory_is_free(card):
    assert two_rounds(card, "pass") == (["warm 3", "warm 3"], [])


@pytest.mark.parametrize(
    ("cuda_init", "trial_seconds", "reason"),
    [
        ("raise RuntimeError('initialization error\\nadvice')", 120, "RuntimeError: initialization error"),
        (f"os.kill(os.getpid(), {int(signal.SIGKILL)})", 120, "it crashed."),
        ("time.sleep(3600)", 0.2, "within 0.2 s on a node, whose GPU may be stuck."),
    ],
)
def test_a_fork_that_cant_start_cuda_leads_to_cold_starts_and_says_why(
    card, cuda_init, trial_seconds, reason
):
    workers, [note] = two_rounds(card, cuda_init, trial_seconds)
    assert workers == ["cold 3", "cold 3"]
    assert note.startswith("Workers start cold")
    assert note.endswith(reason)


def test_memory_that_is_never_freed_is_waited_for_only_so_long(card, monkeypatch, capsys):
    monkeypatch.setattr(forks, "_FREEING_SECONDS", 0.3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    idle = forks.used_gpu_mib()
    assert idle == {"GPU-a": 3}
    assert "--id=2,3" in (card.parent / "asked").read_text()
    card.write_text("70003\n")
    forks.await_gpu_memory(idle)
    [note] = notes_in(capsys.readouterr().out)
    assert "still holds 70,000 MiB" in note


def test_a_stuck_or_missing_nvidia_smi_holds_nothing_up(card, monkeypatch):
    monkeypatch.setattr(forks, "_QUERY_SECONDS", 0.2)
    (card.parent / "nvidia-smi").write_text("#!/bin/sh\nexec sleep 600\n")
    began = time.monotonic()
    forks.await_gpu_memory({"GPU-a": 3})
    assert time.monotonic() - began < 20
    monkeypatch.setenv("PATH", str(card.parent / "nowhere"))
    assert forks.used_gpu_mib() == {}


SPOILT_WARM_UP = """
from jobs.contract.train import TrainJob
from jobs.train.launch import run_and_exit
from jobs.train.engines.torch.pretrain import pretrain

def warm_up(job):
    raise OSError("a hiccup")

run_and_exit(TrainJob, pretrain, warm_up)
"""


@pytest.mark.slow
def test_the_user_hears_once_that_two_nodes_start_cold_and_they_train(tmp_path, corpus, witness):
    from blocks.mock.settings import MockSettings

    (program := tmp_path / "spoilt.py").write_text(SPOILT_WARM_UP)
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\n[ "$2" = jobs.train.engines.torch.pretrain ] || exec {sys.executable} "$@"\n'
        f'shift 2\nexec {sys.executable} {program} "$@"\n'
    )
    python.chmod(0o755)
    with opened(
        MockSettings(workdir=str(tmp_path / "runs"), python=str(python)), nodes=2, max_steps=2
    ) as run:
        shown = witness(run)
        assert train(run, corpus, None).checkpoint.step == 2
    [note] = [note for note in shown.notes if note.startswith("Workers start cold")]
    assert note.endswith("warming up failed with OSError: a hiccup")
    assert sum(note in log.read_text() for log in Path(run.dir).rglob("0.[01].log")) == 2
