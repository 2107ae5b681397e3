"""A trainer whose weights are the list of its steps' learning rates.

It resumes, saves and prunes with the real engines' code. It notes each save in `SAVES`, and
waits before the step that the file `HOLD` names.
"""

import json
import os
import time
from pathlib import Path

from jobs.contract import program
from jobs.contract.events import emit
from jobs.contract.train import TrainedModel, TrainJob
from jobs.train.checkpoints import store
from jobs.train.checkpoints.resuming import Alone, starting_point


def pretend(job):
    standing, hold = starting_point(job, Alone()), Path(os.environ["HOLD"])
    rates = json.loads(Path(standing.path, "weights").read_text()) if standing.path else []
    emit("resumed", step=standing.step)
    for step in range(standing.step + 1, job.recipe.max_steps + 1):
        while hold.exists() and step >= int(hold.read_text()):
            hold.with_name("held").touch()
            time.sleep(0.02)
        rates.append(job.recipe.optimizer.rate(step))
        standing.advance(step, 1 / step)
        emit("step", step=step, total=job.recipe.max_steps, loss=1 / step, seconds=0.01)
        if step % job.recipe.checkpoint_every == 0 or job.must_save(step) or step == job.recipe.max_steps:
            standing = save(job, standing, rates)
    return TrainedModel.at(standing, job.recipe)


def save(job, draft, rates):
    (folder := store.unfinished_folder(job.checkpoints)).mkdir(parents=True)
    (folder / "weights").write_text(json.dumps(rates))
    draft.files, draft.cooldown = (
        {"weights": store.checksum(folder / "weights")},
        job.recipe.optimizer.cooldown,
    )
    saved, every = store.commit(folder, draft), job.settings.keep_every
    with open(os.environ["SAVES"], "a") as log:
        print(json.dumps([job.name, saved.id, saved.step, bool(every and saved.step % every == 0)]), file=log)
    emit("checkpoint", step=saved.step)
    store.prune(job.checkpoints, job.settings.keep_checkpoints, job.milestones)
    return saved


program.main(TrainJob, pretend)
