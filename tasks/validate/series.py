"""A run's validations, numbered in its folder. None is ever reused, but one that is still open is joined.

0007/plan.json       created exclusively, and so the same for every flow that joins
0007/dcgm/ ...       each check's ledger and logs
0007/result.json     the verdicts, and the history up to them
"""

import time

from jobs.contract.fingerprints import fingerprint
from jobs.contract.records import Record
from jobs.contract.validation import Health, ValidationSettings
from tasks.runtime.run import Run
from tasks.validate.checks import resources_of
from tasks.validate.history import History
from tasks.validate.node_checks import dcgm_deadline
from tasks.validate.plan import ValidationPlan, make_plan

_RECENT = 5
"""Validations with other settings may have begun since the one that a restarted flow looks for."""


class Conclusion(Record):
    health: Health
    history: History = History()
    cluster: str = ""
    """The name of its cluster, where that was known. Several may share a workdir."""


def open_validation(run: Run, settings: ValidationSettings) -> tuple[str, ValidationPlan]:
    """The folder and plan of the validation to carry on with: an open one that is fresh, or a new one."""
    cluster = {name: getattr(run.cluster, name) for name in type(run.cluster).model_fields}
    request = fingerprint(settings, resources_of(run), cluster)
    while True:
        folders = _folders(run)
        # A rival's folder appears a moment before its plan does, and is then still to be won.
        if folders and not any(not name.startswith(".") for name in run.files.list(folders[0])):
            del folders[0]
        forgotten: dict[str, str] = {}
        settled = False
        for folder in folders[:_RECENT]:
            if run.files.stat(f"{folder}/result.json"):
                settled = True
            elif plan := run.read(f"{folder}/plan.json", ValidationPlan):
                if plan.request == request and time.time() < plan.fresh_until:
                    return folder, plan
                forgotten |= {} if settled else plan.on_trial | plan.escaped
        plan = make_plan(run, settings, forgotten)
        plan.request, plan.fresh_until = request, time.time() + _longest(settings)
        folder = next_folder(run, folders)
        if (plan := run.create(f"{folder}/plan.json", plan)).request == request:
            return folder, plan


def latest_conclusion(run: Run) -> Conclusion:
    """Of the cluster's newest validation that was finished, or one that knows nothing."""
    found = (run.read(f"{folder}/result.json", Conclusion) for folder in _folders(run))
    own = (
        each for each in found if each and (not run.cluster_name or each.cluster in ("", run.cluster_name))
    )
    return next(own, Conclusion(health=Health()))


def _folders(run: Run) -> list[str]:
    """Newest first."""
    names = sorted(filter(str.isdecimal, run.files.list(f"{run.dir}/validate")), key=int, reverse=True)
    return [f"{run.dir}/validate/{name}" for name in names]


def next_folder(run: Run, folders: list[str]) -> str:
    return f"{run.dir}/validate/{1 + (int(folders[0].rpartition('/')[2]) if folders else 0):04d}"


def _longest(settings: ValidationSettings) -> float:
    """About the longest that a validation takes."""
    diagnosis = settings.start_within + dcgm_deadline(settings) * settings.dcgm
    return diagnosis + 3 * (settings.start_within + settings.nccl_timeout) * settings.nccl
