"""The runs of a sweep: their names and settings."""

import json
import re
from itertools import product
from typing import Any

from blocks.cluster import Files
from blocks.parsing import parse_settings, with_assignments
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.records import Record
from tasks.settings import SWEEP_SUFFIX, RunSettings

_MEMBERS_FILE = "members.json"
_LONGEST_LABEL = 60
_SHARE_FOR_RUNS = 0.98
"""Of a sweep's budget, in equal parts. The rest is for its own validation."""


class _Members(Record):
    names: list[str] = []


def members_of(sweep: RunSettings) -> list[RunSettings]:
    """A run's name follows from its own values, so a grid can grow without starting the others again."""
    base = sweep.model_dump(mode="json", exclude_unset=True, exclude={"sweep", "teardown"})
    # The sweep itself brings the cluster up, and validates it once.
    base["stages"] = [name for name in sweep.stages if name not in ("provision", "validate")] or ["provision"]
    members: dict[str, RunSettings] = {}
    grid, labels = list(product(*sweep.sweep.vary.values())), iter(sweep.sweep.labels)
    if limits := sweep.budget.limits:
        base["budget"] = {name: _SHARE_FOR_RUNS * limit / len(grid) for name, limit in limits.items()}
    for values in grid:
        given = dict(zip(sweep.sweep.vary, map(_as_text, values), strict=True))
        name = f"{sweep.name.removesuffix(SWEEP_SUFFIX)}-{next(labels, None) or _label(given)}"
        keys = with_assignments(base | {"name": name}, [f"{key}={text}" for key, text in given.items()])
        if sweep.train.resume_from and "train.optimizer.lr" in given:
            # The arm with the parent's own rate would otherwise go on from the end of the parent's decay.
            keys = with_assignments(keys, ["train.restart_lr=true"])
        if name in members:
            raise Mistake(f"sweep.vary: a value is given twice, so two runs would be {name}.")
        members[name] = parse_settings(RunSettings, keys, f"sweep.vary ({name})")
    return list(members.values())


def _as_text(value: Any) -> str:
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _label(given: dict[str, str]) -> str:
    plain = "-".join(f"{key.rpartition('.')[2]}-{_canonical(text)}" for key, text in given.items())
    label = re.sub(r"[^\w.+-]+", "_", plain, flags=re.ASCII)[:_LONGEST_LABEL]
    return label if label == plain else f"{label}-{fingerprint(given)[:6]}"


def _canonical(text: str) -> str:
    """3e-4 on a command line and 0.0003 from a form are the same run."""
    return repr(float(text)) if re.fullmatch(r"-?(\d*\.\d*\d|\d+\.?\d*[eE][-+]?\d+)", text) else text


def store_members(files: Files, sweep_dir: str, names: list[str]) -> None:
    """Store a sweep's runs. Those of an earlier grid stay, since they may have live jobs."""
    known = dict.fromkeys([*stored_members(files, sweep_dir), *names])
    files.write(f"{sweep_dir}/{_MEMBERS_FILE}", _Members(names=list(known)).encode())


def stored_members(files: Files, run_dir: str) -> list[str]:
    """Empty for a run that is no sweep."""
    path = f"{run_dir}/{_MEMBERS_FILE}"
    content = files.read(path) if run_dir.endswith(SWEEP_SUFFIX) else None
    return (_Members.if_whole(content, path) or _Members()).names
