"""Train several jobs in one launch: python -m tests.train.many_jobs JOB.json..."""

import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

from jobs.contract.train import TrainJob
from jobs.train.launch import become_worker
from jobs.train.recovery.watchdog import Watchdog

if become_worker("tests.train.many_jobs", processes=4, gpus=False):
    from jobs.train.engines.torch.loop import train
    from jobs.train.world import join

    for path in map(Path, sys.argv[1:]):
        job = TrainJob.model_validate_json(path.read_bytes())
        world = join(job)
        with open(path.with_suffix(".log") if world.leads else os.devnull, "w") as log, redirect_stdout(log):
            train(job, world, Watchdog(job.settings, world.leads), time.monotonic())
    os._exit(0)
