"""The last part of `check --gpu`: a tiny model, trained by the same job that would train the run's own."""

from collections.abc import Iterator
from dataclasses import replace

from blocks.cluster import Finding, finding_of
from blocks.job import JobSpec
from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.events import Event, parse_event
from jobs.contract.placement import RECORDS
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.provision.training_site import network_fix
from tasks.runtime.run import Run
from tasks.runtime.stage import context_of
from tasks.runtime.work import Ending
from tasks.train.engines import engine_named
from tasks.train.engines.base import TrainingPlan
from tasks.train.plan import make_plan
from tasks.train.recovery.in_place import restarts_in_place
from tasks.train.resolve import resolve
from tasks.train.stage import train
from tasks.train.work import training_job
from tasks.validate.smoke_test import DEADLINE, failed_job

_STEPS, _VOCABULARY, _ROWS_A_PROCESS = 4, 512, 2
_KEPT_SETTINGS = {
    "python",
    "image",
    "processes_per_node",
    "restart_in_place",
    "numa_binding",
    "allow_sockets",
}
_COLD_START = "Workers start cold"
_COLD_FIX = (
    "Training works, but each restart imports everything again. "
    "Take the package that starts CUDA when it is imported out of the image."
)
_TORCH_FIX = "Try another version of torch in train.image or train.python, or set train.compile=false."
_FIXES = {
    "training": _TORCH_FIX,
    "validation": _TORCH_FIX,
    "save": "Put `workdir` on a disk that all nodes share, and that has room.",
}


def try_training(run: Run, nodes: int, start_within: float) -> Iterator[Finding]:
    """Train for a few steps, with a validation and a save in the middle. Everything goes in `run.dir`."""
    if "train" in engine_named(engine := run.settings.train.engine).own_image:
        # Its image may lack transformers, and the torch engine's success would say little of it.
        advice = "train.rehearse=true tries it for a few steps"
        yield Finding("training", True, f"not tried, as train.engine is {engine}; {advice}")
        return
    folder = f"{run.dir}/training"
    try:
        plan = _tiny_plan(run, nodes)
        run.packages["train"] = train.packages(run.settings)
        survey = context_of(run, "train").survey(_job(run, plan, folder), folder, DEADLINE, start_within)
    except PretrainError as error:
        yield finding_of("training", error, "Check train.image and train.python, or the cluster's own.")
        return
    yield from findings_of(plan, survey.endings[0], survey.logs[0])


def _tiny_plan(run: Run, nodes: int) -> TrainingPlan:
    """The settings are those of a GPU on CPUs too, unless the run itself turns them off."""
    own = run.settings.train
    gpus = 0 if run.cluster.simulated else run.resources("train").gpus_per_node
    tiny = {
        "recipe": "tiny",
        "model": {"architecture": resolve(run).recipe.model.architecture, "vocab_size": _VOCABULARY},
        "nodes": nodes,
        "precision": "fp32" if own.precision == "fp32" else "bf16",
        "compile": own.compile is not False,
        "snapshot_every": int(own.asks_for_snapshots),
        "micro_batch_size": _ROWS_A_PROCESS,
        "global_batch_size": _ROWS_A_PROCESS * nodes * (own.processes_per_node or gpus or 1),
        "max_steps": _STEPS,
        "validate_every": _STEPS // 2,
        "checkpoint_every": _STEPS // 2,
    }
    return make_plan(TrainSettings.model_validate(own.model_dump(include=_KEPT_SETTINGS) | tiny), gpus)


def _job(run: Run, plan: TrainingPlan, folder: str) -> JobSpec:
    synthetic = Corpus(
        fingerprint="synthetic",
        prefixes=[],
        shard_tokens=[],
        documents=0,
        tokens=0,
        tokenizer_dir="",
        vocab_size=_VOCABULARY,
        eod_id=_VOCABULARY - 1,
    )
    task = TrainJob(
        folder=folder,
        settings=plan.settings,
        recipe=plan.recipe,
        corpus=synthetic,
        gpus=plan.gpus_per_node > 0,
        network_fix=network_fix(run),
    )
    job = training_job(run, plan, task)
    # Only a job that has a place for its record reports its failures as events.
    env = job.env | {RECORDS: f"{folder}/records"}
    return replace(job, env=env, resources=job.resources.model_copy(update={"time_limit": DEADLINE}))


def findings_of(plan: TrainingPlan, ending: Ending, log: str) -> list[Finding]:
    """What worked, and last what failed. A failure counts even if the agents got over it."""
    events = [event for line in log.splitlines() if (event := parse_event(line))]
    first_round = [event for event in events if not event.get("round")]
    passed = _milestones(plan, first_round)
    findings = _start(first_round) if restarts_in_place(plan.settings) else []
    missing = [subject for subject in _FIXES if subject not in passed]
    has_failed = ending.kind != "done" or any(event["kind"] == "failure" for event in events)
    failed = missing[0] if missing else "training" if has_failed else ""
    findings += [Finding(subject, True, detail) for subject, detail in passed.items() if subject != failed]
    return [*findings, _failure(failed, ending, events, log)] if failed else findings


def _start(events: list[Event]) -> list[Finding]:
    for event in events:
        if event["kind"] == "note" and event["text"].startswith(_COLD_START):
            return [Finding("agent", True, event["text"], _COLD_FIX)]
    if any(event["kind"] == "step" for event in events):
        return [Finding("agent", True, "workers start warm, forked from a process that has the imports done")]
    return []


def _milestones(plan: TrainingPlan, events: list[Event]) -> dict[str, str]:
    """Return what the events show to have worked, by subject."""
    last, settings = {event["kind"]: event for event in events}, plan.settings
    passed = {}
    if step := last.get("step"):
        how = f"{'compiled' if settings.compile else 'uncompiled'}, in {settings.precision}"
        unit = ("GPU", "GPUs") if plan.gpus_per_node else ("CPU process", "CPU processes")
        where = f"{plan.world_size} {unit[plan.world_size > 1]}"
        passed["training"] = (
            f"{step['step']} steps of a tiny {plan.recipe.model.architecture}, {how}, on {where}"
        )
    if validation := last.get("validation"):
        passed["validation"] = f"the loss at step {validation['step']} is {validation['loss']:.2f}"
    if checkpoint := last.get("checkpoint"):
        passed["save"] = f"the checkpoint of step {checkpoint['step']} is complete"
    return passed


def _failure(subject: str, ending: Ending, events: list[Event], log: str) -> Finding:
    failures = [event for event in events if event["kind"] == "failure"]
    if not failures:
        message = ending.message or f"ended with no {subject}."
        return failed_job(subject, replace(ending, message=message), log, _FIXES[subject])
    # A process's own error comes before those of the peers that lose it, which are transient.
    first = min(failures, key=lambda event: (event.get("round") or 0, event["passing"]))
    if first.get("unexplained"):
        words = first["message"].strip().splitlines()[0][:300]
        return Finding(subject, False, f"on {first.get('node')}: {words}", _FIXES[subject])
    return finding_of(subject, Mistake(first["message"]), _FIXES[subject])
