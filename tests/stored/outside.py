"""An optimizer and a stage from outside the source, as docs/architecture.md shows them."""

import json
import sys
from pathlib import Path

from pydantic import BaseModel

from blocks.job import JobSpec
from jobs.contract.fingerprints import fingerprint
from jobs.contract.model import ConvertedModel
from jobs.contract.optimizers import OptimizerKind, register_optimizer
from jobs.contract.program import main
from jobs.contract.records import Record
from tasks.runtime.context import Context
from tasks.runtime.stage import stage
from tasks.runtime.work import Work
from tasks.stages import StageEntry, register_stage


class WeighJob(BaseModel):
    model: str


class Weight(Record):
    bytes: int = 0


@stage(outputs=("bytes",))
def weigh(ctx: Context, model: ConvertedModel) -> Weight:
    job = JobSpec.module(__name__, WeighJob(model=model.path))
    folder = f"{ctx.run.dir}/weigh/{fingerprint(model.fingerprint)}"
    [weight] = ctx.execute(Work(job, folder, Weight, preview=lambda _: Weight()))
    ctx.outputs(bytes=weight.bytes)
    return weight


def run_all(runs, cluster):
    """Register both, then run each of `runs`, and print what `--json` would."""
    register_optimizer(OptimizerKind("sign", "tests.stored.sign_descent:SignDescent", moments=0))
    register_stage(StageEntry("weigh", __name__, takes=("convert",)))
    from blocks.mock.settings import MockSettings
    from flows.pipeline import run_pipeline
    from jobs.contract.errors import Mistake
    from tasks.settings import RunSettings

    def result(settings):
        try:
            state = run_pipeline(RunSettings(**settings), MockSettings(**cluster))
        except Mistake as error:
            return {"error": str(error)}
        return state.summary() | {"settings": state.settings}

    json.dump([result(each) for each in runs], sys.stdout)


if __name__ == "__main__":
    main(WeighJob, lambda job: Weight(bytes=Path(job.model, "model.safetensors").stat().st_size))
