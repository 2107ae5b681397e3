"""A flow of one stage whose job is a shell script, to try the real runtime on a real cluster."""

import json
import sys
from pathlib import Path

from blocks.slurm.settings import SlurmSettings
from jobs.contract.records import Record
from tasks.runs.opening import open_run
from tasks.runtime.stage import stage
from tasks.runtime.work import Work
from tasks.settings import RunSettings
from tests.blocks.contract.driver import shell_job

RUN = "small"
_NOTE_START = 'echo "$SLURM_JOB_ID $PF_ELEMENT $PF_NODE" >>"$1/starts"'
_PUBLISH = 'mkdir -p "$PF_RECORDS"; echo {} >"$PF_RECORDS/$PF_ELEMENT.json"'
UNTIL_GO = 'echo waiting; until [ -e "$1/go" ]; do sleep 0.1; done'


@stage()
def convert(ctx, script, options):
    job = shell_job(f"{_NOTE_START}\n{script}\n{_PUBLISH}", ctx.run.cluster.workdir, **options)
    return ctx.execute(Work(job, f"{ctx.run.dir}/work", Record, lambda _: Record()))


def run_script(cluster, script, **options):
    """Returns the stage's state. In the script, `$1` is the workdir."""
    with open_run(RunSettings(name=RUN, stages=["convert"]), cluster) as run:
        convert(run, script, options)
        return run.report.state.stages["convert"]


def starts(cluster):
    """The job id, element and node of every process that has begun."""
    path = Path(cluster.workdir, "starts")
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def go(cluster):
    Path(cluster.workdir, "go").touch()


if __name__ == "__main__":
    run_script(SlurmSettings(**json.loads(sys.argv[1])), UNTIL_GO)
