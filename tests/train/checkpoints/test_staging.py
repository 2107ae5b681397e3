"""A save copies the state once, into memory of just its size, and no rank's disk work grows with the job."""

import gc
import pickle
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.train.samples import make_corpus, make_job, stored_tensors

pytestmark = pytest.mark.slow


@pytest.fixture
def saving(tmp_path):
    """A learner, its files and its world, in one process."""
    import torch.distributed as dist

    from jobs.train.engines.torch.checkpoint_files import DistributedFiles
    from jobs.train.engines.torch.learner import Learner
    from jobs.train.world import join

    job = make_job(tmp_path / "run", make_corpus(tmp_path / "corpus"))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    learner = Learner(job, world := join(job))
    yield learner, DistributedFiles(learner, world, job.settings.lora), job
    dist.destroy_process_group()


def test_the_writer_takes_the_copy_as_it_is_and_training_may_go_on(saving, tmp_path, monkeypatch):
    import torch

    learner, files, _ = saving
    state = {name: tensor.to_local() for name, tensor in learner.state().items()}
    for number in (1, 2):
        before, pending = {name: tensor.clone() for name, tensor in state.items()}, []
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "clone", Mock(side_effect=AssertionError("a second copy")))
            files.write(tmp_path / str(number), pending.append)
            for tensor in state.values():
                tensor.add_(1)
            pending[0].result()
        torch.testing.assert_close(stored_tensors(tmp_path / str(number)), before, rtol=0, atol=0)


def test_a_checkpoint_of_python_3_13_is_read_by_the_others(saving, tmp_path):
    from jobs.train.checkpoints.reader import read_index

    saving[1].write(tmp_path, lambda pending: pending.result())
    index = tmp_path / ".metadata"
    # Protocol 2 names modules in plain lines, and has no frames whose length would change.
    plain = pickle.dumps(pickle.loads(index.read_bytes()), protocol=2)
    index.write_bytes(plain.replace(b"cpathlib\n", b"cpathlib._local\n"))
    assert b"pathlib._local" in index.read_bytes()
    assert read_index(str(tmp_path)).storage_meta.checkpoint_id == tmp_path


def test_memory_is_pinned_at_its_own_size_and_released(monkeypatch):
    import torch

    from jobs.train.checkpoints.staging import HostCopy

    runtime = Mock()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", Mock())
    on_gpu = Mock(
        is_cuda=True, nbytes=5 << 20, numel=lambda: 5 << 18, shape=(5, 1 << 18), dtype=torch.float32
    )
    copy = HostCopy([on_gpu])
    address = copy.tensors[0].data_ptr()
    runtime.cudaHostRegister.assert_called_once_with(address, 5 << 20, 0)
    del copy
    gc.collect()
    runtime.cudaHostUnregister.assert_called_once_with(address)


def test_only_the_leading_rank_lists_a_checkpoints_folder(saving, tmp_path, monkeypatch):
    from jobs.train.checkpoints.saving import Saves

    for rank in range(20):
        (tmp_path / f"__{rank}_0.distcp").write_bytes(b"x" * rank)
    (tmp_path / "__7_1.distcp").touch()
    world = Mock(leads=False, rank=7, from_leader=lambda value: {tmp_path})
    for listing in ("rglob", "glob", "iterdir"):
        monkeypatch.setattr(Path, listing, Mock(side_effect=AssertionError("a listing")))
    Saves(saving[2], world, Mock())._seal(tmp_path, Mock())
    summed = world.gather.call_args.args[0]
    assert {path.name: size for path, (size, _) in summed.items()} == {"__7_0.distcp": 7, "__7_1.distcp": 0}
