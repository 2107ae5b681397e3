"""Where an attempt starts, for every engine."""

import shutil
from pathlib import Path

import pytest

from jobs.contract.engines import Nemo1Job
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.train import Checkpoint, TrainedModel
from jobs.train.checkpoints import store
from jobs.train.checkpoints.resuming import Alone, starting_point
from jobs.train.engines.nemo import v1, v1_saves
from tests.train.samples import events_in, make_corpus, make_job

PARENT = Checkpoint(path="/parent", id="p", step=20, first_loss=9, recent_losses=[5] * 10)


@pytest.fixture
def job(tmp_path):
    return make_job(tmp_path / "run", make_corpus(tmp_path / "corpus"), max_steps=50)


def save(job, draft):
    """Returns the checkpoint's one file."""
    (written := Path(job.folder, f"gpt--val_loss=1-step={draft.step}-consumed_samples=1-last")).mkdir(
        parents=True
    )
    (written / "weights").write_text("whole")
    saved = v1_saves.adopt(v1_saves.Saved(draft.step, 1, written), draft, job.checkpoints)
    return Path(saved.path, written.name, "weights")


def at(step):
    return Checkpoint(path="", id="", step=step)


def test_a_fork_has_its_own_losses_and_tokens_over_all_its_attempts(job):
    job.fork = PARENT
    for step, loss in ((21, 4), (22, 2)):
        standing = starting_point(job, Alone())
        standing.advance(step, loss)
        save(job, standing)
    trained = TrainedModel.at(starting_point(job, Alone()), job.recipe)
    assert (trained.first_step, trained.steps, trained.first_loss, trained.final_loss) == (20, 22, 4, 3)
    assert trained.tokens_seen == 2 * job.recipe.tokens_per_step


def test_a_stored_fork_that_holds_its_parents_losses_drops_them(job):
    job.fork = PARENT
    save(job, PARENT.model_copy(update={"step": 22, "recent_losses": [5] * 8 + [4, 2]}))
    standing = starting_point(job, Alone())
    assert (standing.first_step, standing.first_loss, standing.recent_losses) == (20, 4, [4, 2])


@pytest.mark.parametrize("fork", [None, PARENT])
def test_training_does_not_start_over_when_its_checkpoints_are_gone(job, fork):
    job.fork, job.reached = fork, 30
    with pytest.raises(Mistake, match=r"had saved step 30, and .* no usable checkpoint"):
        starting_point(job, Alone())
    for leads in (True, False):
        with pytest.raises(Mistake, match="had saved step 30"):
            v1._starting_point(Nemo1Job(**dict(job), script=""), leads)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("")], ids=["purged", "emptied"])
def test_an_only_checkpoint_that_is_damaged_stops_training_and_stays(job, harm):
    harm(save(job, at(10)))
    with pytest.raises(Mistake, match=r"Every checkpoint .* is damaged \(step-00000010: .*weights"):
        starting_point(job, Alone())
    assert [checkpoint.step for checkpoint in store.kept(job.checkpoints)] == [10]


def test_an_older_checkpoint_stands_in_for_a_lost_one_with_a_note(job, capsys):
    save(job, at(10))
    shutil.rmtree(save(job, at(20)).parents[1])
    job.reached = 20
    assert starting_point(job, Alone()).step == 10
    (note,) = events_in(capsys.readouterr().out, "note")
    assert note["text"] == "The checkpoint of step 20 is lost, so training goes on from step 10."


def test_all_ranks_of_nemo1_begin_again_from_the_checkpoint_before_a_damaged_one(job):
    job = Nemo1Job(**dict(job), script="")
    save(job, at(10))
    save(job, at(20)).write_text("cut")
    with pytest.raises(TransientError, match="step-00000020 was damaged"):
        v1._starting_point(job, leads=True)
    assert [v1._starting_point(job, leads).step for leads in (False, True)] == [10, 10]


def test_nemo1_counts_from_the_launchers_checkpoint(job):
    job = Nemo1Job(**dict(job), script="", start="/a/gpt--val_loss=8.70-step=3-consumed_samples=24.0-last")
    assert v1._starting_point(job, leads=True).first_step == 3
