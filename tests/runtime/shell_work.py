"""Work made of a few lines of shell, which runs on any cluster and counts how often it starts."""

from pathlib import Path

import pytest

from blocks.job import JobSpec
from jobs.contract.records import Record
from tasks.runtime.stage import stage
from tasks.runtime.work import Work
from tests.conftest import wait_for

PUBLISH = """
mkdir -p "$PF_RECORDS"; echo made > "$HERE/out-$PF_ELEMENT"
echo "{\\"path\\": \\"$HERE/out-$PF_ELEMENT\\"}" > "$PF_RECORDS/.$PF_ELEMENT"
mv "$PF_RECORDS/.$PF_ELEMENT" "$PF_RECORDS/$PF_ELEMENT.json"
"""
WAIT_FOR_GATE = 'until [ -e "$HERE/gate" ]; do sleep 0.05; done'
FIRST_TRY = '[ "$(grep -c "^$PF_ELEMENT$" "$HERE/starts")" = 1 ]'


class Made(Record):
    path: str

    def paths(self):
        return [self.path]


def shell_work(run, script="", name="work", elements=(0,), job=None, **options):
    folder = f"{run.dir}/{name}"
    whole = f'echo $PF_ELEMENT >> "$HERE/starts"\n{script}\n{PUBLISH}'
    spec = JobSpec(("sh", "-c", whole), elements=elements, env={"HERE": folder}, **(job or {}))
    return Work(spec, folder, Made, preview=lambda element: Made(path="<made>"), **options)


def starts(work):
    """The element of each start, in order."""
    path = Path(work.folder, "starts")
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def open_gate(work):
    Path(work.folder, "gate").touch()


@stage()
def download(ctx, work):
    return ctx.execute(work)


@stage()
def tokenize(ctx, work, earlier=()):
    return ctx.execute(work)


class Killed(BaseException):
    """Stands for the flow's death: nothing catches it."""


def die_at(monkeypatch, target, method, after=False, when=lambda *args: True):
    real = getattr(target, method)

    def dying(*args):
        if not when(*args):
            return real(*args)
        if after:
            real(*args)
        raise Killed

    monkeypatch.setattr(target, method, dying)


def leave_running(run, work, monkeypatch):
    die_at(monkeypatch, run.scheduler, "poll")
    with pytest.raises(Killed):
        download(run, work)
    monkeypatch.undo()
    wait_for(lambda: starts(work))
