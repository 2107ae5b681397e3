"""The torch engine's program, with a dense mask between documents where a GPU would get a block mask."""

from unittest.mock import patch

from jobs.contract.train import TrainedModel, TrainJob
from jobs.train.engines.torch.pretrain import pretrain
from jobs.train.launch import become_worker, run_and_exit


def _work(job: TrainJob) -> TrainedModel | None:
    # The engine would have torchrun start its own module, which lacks the patch.
    if not become_worker("benchmarks.gpu_check.dense_mask", job.settings.processes_per_node, job.gpus):
        return None
    with patch("jobs.train.model.parallel.BLOCK_SPARSE", "sdpa"):
        return pretrain(job)


if __name__ == "__main__":
    run_and_exit(TrainJob, _work)
