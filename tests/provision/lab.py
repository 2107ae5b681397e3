"""A folder in which stand-ins for the clouds' tools keep their state, and what the tests share."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest

from blocks.provision.provisioner import Login
from blocks.slurm.settings import SlurmSettings

STAND_INS = Path(__file__).parent / "stand_ins"
REGION = "us-east-1"
WITH_MOTO = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Tried to parse AWS")]


@dataclass
class Notes:
    notes: list[str] = field(default_factory=list)
    states: list[str] = field(default_factory=list)
    shown: dict[str, str] = field(default_factory=dict)

    def note(self, text):
        self.notes.append(text)

    def progress(self, fraction, text):
        self.states.append(text)

    def show(self, title, text):
        self.shown[title] = text


@dataclass
class Lab:
    folder: Path
    report: Notes = field(default_factory=Notes)

    def __truediv__(self, name):
        return self.folder / name

    def calls(self, start):
        log = self / "calls"
        return (
            [line for line in log.read_text().splitlines() if line.startswith(start)] if log.exists() else []
        )

    def cluster(self, kind, ssh=None, **provision):
        aws = {"region": REGION, "zone": f"{REGION}a"}
        defaults = {
            "hyperpod": aws | {"lifecycle_scripts": str(self / "scripts")},
            "parallelcluster": aws | {"ssh_from": "203.0.113.0/24"},
            "nephele": {"checkout": str(self / "nephele"), "region": "West US 2"},
            "gcp-toolkit": {"project": "my-project", "zone": "us-central1-a"},
        }[kind]
        return SlurmSettings(
            workdir="/fsx/runs",
            ssh={
                "key_file": str(self / "id"),
                "user": self.user if kind == "hyperpod" else "",
                **(ssh or {}),
            },
            provision={"kind": kind, "name": "unit", **defaults, **provision},
        )

    @property
    def user(self):
        return self.folder.owner()

    @property
    def login(self):
        return Login(self.user, str(self / "id"))
