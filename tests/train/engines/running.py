"""Runs the pipeline on the mock with one of NVIDIA's engines, and reads what its jobs said."""

import shlex
from itertools import groupby
from pathlib import Path

import pytest
import yaml

from blocks.mock.settings import MockSettings
from flows.pipeline import run_pipeline
from jobs.contract.data import Corpus
from jobs.contract.engines import NEMO1_CONFIG
from jobs.contract.events import parse_event
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.runs.control import cancel_run
from tasks.settings import RunSettings
from tasks.train.engines import engine_named
from tasks.train.engines.shared import flatten
from tasks.train.plan import make_plan

PROJECT = Path(__file__).parents[3]
DATA_STAGES = ["download", "tokenize"]
SMALL = {"layers": 2, "hidden": 64, "heads": 4, "ffn": 128, "context": 32}
PILE = Corpus(
    fingerprint="pile",
    prefixes=[f"/fsx/data/my-gpt3_{number:02d}_text_document" for number in range(30)],
    shard_tokens=[10**10] * 30,
    documents=10**8,
    tokens=3 * 10**11,
    tokenizer_dir="/fsx/data/tokenizer",
    vocab_size=50257,
    eod_id=50256,
)
NO_DATA = PILE.model_copy(update={"prefixes": [], "shard_tokens": [], "tokenizer_dir": ""})


def shimmed_python(venv, folder):
    """An interpreter of `.tools/<venv>` in which CUDA is played by the CPU."""
    python, shim = PROJECT / ".tools" / venv / "bin/python", Path(__file__).with_name("shim")
    wrapper = folder / "python"
    wrapper.write_text(
        "#!/bin/sh\n"
        "export TORCHDYNAMO_DISABLE=1 OTEL_SDK_DISABLED=true HF_HUB_OFFLINE=1 GLOO_SOCKET_IFNAME=lo\n"
        f'PYTHONPATH={shlex.quote(str(shim))}:$PYTHONPATH exec {shlex.quote(str(python))} "$@"\n'
    )
    wrapper.chmod(0o755)
    return str(wrapper)


def pipeline(workdir, name, stages, train, cluster=None, **settings):
    """The run's summary."""
    mock = MockSettings(workdir=str(workdir), **(cluster or {}))
    run = RunSettings(name=name, stages=DATA_STAGES + stages, train=train, **settings)
    try:
        return run_pipeline(run, mock).summary()
    finally:
        cancel_run(mock, mock.connect(), f"{workdir}/{name}")


def outputs(summary, stage):
    return summary["stages"][stage]["outputs"]


def attempts(summary):
    """The events of each start of training's workers, in a new job or in place."""
    folders = sorted(
        (path.parent for path in Path(summary["run_dir"]).glob("train/**/settings.json")), key=_number
    )
    logs = ("".join(log.read_text() for log in sorted(folder.glob("*.log"))) for folder in folders)
    jobs = [sorted(filter(None, map(parse_event, log.splitlines())), key=_round) for log in logs]
    return [list(events) for job in jobs for _, events in groupby(job, _round)]


def _round(event):
    return event.get("round", 0)


def _number(folder):
    return (folder / "settings.json").stat().st_mtime_ns


def losses(events, kind="step"):
    return {event["step"]: event["loss"] for event in events if event["kind"] == kind}


def resumed_at(events):
    return next(event["step"] for event in events if event["kind"] == "resumed")


def told(summary):
    """What training's last job was told."""
    newest = max(
        (path.parent for path in Path(summary["run_dir"]).glob("train/**/settings.json")), key=_number
    )
    return TrainJob.model_validate_json((newest / "settings.json").read_bytes())


def converted_loss(summary):
    """The converted model's loss, by transformers alone, on the sequences that the engine validated on."""
    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM

    from jobs.train.data.validation_set import ValidationSet

    validation = ValidationSet(told(summary), 0)
    held_out, count = validation.sequences[""], validation.counts[""]
    tokens = torch.from_numpy(np.stack([held_out[number] for number in range(count)]))
    model = AutoModelForCausalLM.from_pretrained(
        outputs(summary, "convert")["model_dir"], dtype=torch.float32
    )
    with torch.no_grad():
        logits = model(tokens[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).item()


def job_for(corpus=PILE, gpus_per_node=8, **train):
    """The job that an engine asks for, once it has accepted the plan."""
    plan = make_plan(TrainSettings(**train), gpus_per_node)
    engine = engine_named(plan.settings.engine)
    engine.check(plan)
    task = TrainJob(name="run", folder="/fsx/run", settings=plan.settings, recipe=plan.recipe, corpus=corpus)
    return engine.job(plan, task)


def nemo1_config(job):
    return flatten(yaml.safe_load(job.inputs[NEMO1_CONFIG]))


def launcher_resolved(name):
    """A config that NVIDIA's launcher wrote. They aren't ours to keep in the repository."""
    path = PROJECT.parent / "shared/nvidia/launcher-configs" / f"{name}.yaml"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return path
