"""Prints a training job's events and makes empty checkpoints, for quick tests of the flow's side.

`script.json` in the run's folder lists what each attempt does: the step that it gets to, and how it ends.
With `gate:` in front, it first waits for the file `gate-<attempt>` there.
"""

import json
import time
from pathlib import Path

from jobs.contract import program
from jobs.contract.errors import TransientError
from jobs.contract.events import emit
from jobs.contract.placement import Placement
from jobs.contract.train import Checkpoint, TrainedModel, TrainJob
from jobs.train.checkpoints import store


def pretend(job):
    if Placement().node_rank:
        return None
    script, attempt = Path(job.folder, "script.json"), int(Path.cwd().name[:4])
    lines = json.loads(script.read_text())[attempt - 1 :] if script.exists() else []
    last, ending, seconds = lines[0] if lines else (job.recipe.max_steps, "done", [0.01])
    checkpoint = (store.kept(job.checkpoints) or [job.fork])[-1]
    first = checkpoint.step if checkpoint else 0
    emit("resumed", step=first)
    # Until the flow has seen the job's nodes.
    time.sleep(1 if len(seconds) > 1 else 0)
    for step in range(first + 1, last + 1):
        emit(
            "step",
            step=step,
            total=job.recipe.max_steps,
            loss=1 / step,
            seconds=seconds[min(step, len(seconds)) - 1],
        )
        if step % job.recipe.checkpoint_every == 0 or step == job.recipe.max_steps:
            (folder := store.unfinished_folder(job.checkpoints)).mkdir(parents=True)
            draft = Checkpoint(path="", id="", step=step, recent_losses=[1 / step], identity=job.identity)
            draft.first_step = job.fork.step if job.fork else 0
            checkpoint = store.commit(folder, draft)
            emit("checkpoint", step=step)
    if ending.startswith("gate:"):
        while not Path(job.folder, f"gate-{attempt}").exists():
            time.sleep(0.05)
        ending = ending.removeprefix("gate:")
    if ending == "wait":
        time.sleep(900)
    if ending != "done":
        raise TransientError("As the script says.", ending)
    return TrainedModel.at(checkpoint, job.recipe)


program.main(TrainJob, pretend)
