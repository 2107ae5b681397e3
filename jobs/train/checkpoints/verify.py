"""Reads checkpoints whole, to tell whether they are as they were written."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from jobs.contract.program import main
from jobs.contract.train import Checkpoint, Verified, VerifyJob
from jobs.train.checkpoints.store import damage

_READERS = 8


def find_damage(checkpoint: Checkpoint) -> str:
    with ThreadPoolExecutor(_READERS) as pool:
        return next(
            filter(None, pool.map(partial(damage, checkpoint, world_size=_READERS), range(_READERS))), ""
        )


def verify(job: VerifyJob) -> Verified:
    """Compare each checkpoint's files with their sums."""
    return Verified(damage={each.path: found for each in job.checkpoints if (found := find_damage(each))})


if __name__ == "__main__":
    main(VerifyJob, verify)
