"""A fork takes from its parent all that it doesn't set."""

import json
import shutil

import pytest

from flows.pipeline import run_pipeline, show_pipeline
from jobs.contract.errors import Mistake
from tasks.lineage.past import visible
from tasks.lineage.training_state import trained_on
from tasks.reporting.report import Display, displaying
from tasks.runs.grid import members_of
from tasks.runs.opening import dry_run
from tasks.settings import RunSettings, SweepSettings
from tasks.train.identity import new_identity
from tasks.train.resolve import resolve
from tests.runs.study import Study, weights_of
from tests.train.samples import SMALL

pytestmark = pytest.mark.slow
STAGES = ["download", "extract", "tokenize", "train", "convert"]
UNUSUAL = (
    "train.model.rotary_base=50000",
    "train.seed=7",
    "train.z_loss=0.001",
    "train.document_masking=true",
    "train.optimizer.lr=0.004",
    "train.keep_checkpoints=9",
    "data.curate.dedup=exact",
)


def fork(name="fork", data=None, **train):
    return RunSettings(name=name, stages=STAGES, train=train, **({"data": data} if data else {}))


@pytest.fixture(scope="module")
def family(tmp_path_factory, text, preloaded_python):
    """A parent of 20 steps on a mixture, with no setting at its default, and its weights."""
    study = Study(tmp_path_factory.mktemp("family"), text, preloaded_python)
    other = study.folder / "other.jsonl"
    other.write_text("".join(json.dumps({"body": f"line {n} of other words " * 9}) + "\n" for n in range(99)))
    corpora = {
        "a": {"source": str(text), "weight": 3},
        "b": {"source": str(other), "weight": 1, "text_field": "body"},
    }
    study.parent = (
        f"data={json.dumps({'corpora': corpora, 'tokenizer': 'train', 'vocab_size': 300})}",
        "train.phases=[{from_step: 15, weights: {b: 1}}]",
        "train.max_steps=20",
        *UNUSUAL,
    )
    return study, weights_of(study.run(*study.parent))


def test_a_fork_of_two_keys_ends_with_the_weights_of_its_parent_trained_that_far(family):
    study, weights = family
    notes, display = [], Display()
    display.note = lambda stage, text: notes.append(text)
    with displaying(display):
        assert weights_of(run_pipeline(fork(resume_from="gpt@10", max_steps=20), study.cluster)) == weights
    assert notes[0].endswith("and trains as that run did, with no change.")

    further = weights_of(run_pipeline(fork("further", resume_from="fork", max_steps=26), study.cluster))
    shutil.copytree(study.dir, study.workdir / "copy")
    assert further == weights_of(study.run(*study.parent, "name=copy", "train.max_steps=26"))

    # Once it has begun, it needs its parent no more.
    shutil.rmtree(study.workdir / "fork")
    again = run_pipeline(fork("further", resume_from="fork", max_steps=26), study.cluster)
    assert again.stages["train"].status == "cached"


def resolved(study, **settings):
    run = dry_run(fork("other", resume_from="gpt@10", **settings), study.cluster, ())
    return run.settings, resolve(run).recipe


def test_naming_the_parents_recipe_again_resets_nothing(family):
    settings, recipe = resolved(family[0], recipe="tiny", model={"dropout": 0.1})
    assert (recipe.model.rotary_base, recipe.model.context) == (50000, SMALL["context"])
    assert (recipe.model.dropout, recipe.optimizer.lr, recipe.max_steps) == (0.1, 0.004, 20)
    assert (settings.train.z_loss, settings.train.nodes, settings.data.curate.dedup) == (0.001, 1, "exact")


def test_a_form_that_spells_out_every_default_inherits_too(family):
    sent = RunSettings(**fork("other", resume_from="gpt@10").model_dump(mode="json"))
    settings = dry_run(sent, family[0].cluster, ()).settings
    assert (list(settings.data.corpora), settings.train.seed) == (["a", "b"], 7)
    assert resolved(family[0], z_loss=0)[0].train.z_loss == 0


def test_other_data_replaces_the_mixture_and_keeps_the_curation(family, text):
    settings, _ = resolved(family[0], data={"source": str(text)})
    assert (settings.data.corpora, settings.train.phases, settings.data.curate.dedup) == ({}, [], "exact")
    settings, _ = resolved(family[0], data={"corpora": {"b": {"weight": 9}}})
    assert [(each.weight, each.text_field) for each in settings.data.corpora.values()] == [
        (3, None),
        (9, "body"),
    ]
    assert not settings.train.phases


def test_it_starts_by_showing_what_differs_and_plans_with_its_parents_values(family):
    notes, display = [], Display()
    display.note = lambda stage, text: notes.append(text)
    with displaying(display):
        longer = fork("other", resume_from="gpt", max_steps=30, model={"context": 32})
        plan = show_pipeline(longer, family[0].cluster)["plan"]
    [note] = [each for each in notes if each.startswith("It forks from step 20")]
    assert note.splitlines()[1:] == [
        "  train.model.context was 16 and is now 32",
        "  train.global_batch_size was 8 and is now 4",
        "  train.max_steps was 20 and is now 30",
    ]
    assert (plan["lr"], plan["tokens"], plan["origins"]["lr"]) == (0.004, 10 * 4 * 32, "the parent run")


def test_a_warm_up_that_would_be_over_before_the_fork_is_refused(family):
    with pytest.raises(Mistake, match="warmup_steps counts from step 0"):
        run_pipeline(fork("other", resume_from="gpt@10", optimizer={"warmup_steps": 5}), family[0].cluster)


def test_a_cooled_parent_is_forked_from_before_its_cooldown_and_its_data_must_be_unchanged(study, tmp_path):
    study.text = shutil.copy(study.text, tmp_path / "text.jsonl")
    wsd = ("train.optimizer={schedule: wsd, warmup_steps: 2}", "train.max_steps=10")
    study.run(*wsd)
    forked = run_pipeline(fork(resume_from="gpt", max_steps=20), study.cluster)
    assert weights_of(forked) == weights_of(study.run(*wsd, "train.max_steps=20"))
    study.text.write_text(study.text.read_text().replace("node", "rack"))
    with pytest.raises(Mistake, match=r"takes its parent's data, and data\.source has changed"):
        run_pipeline(fork("late", resume_from="gpt", max_steps=30), study.cluster)


def first_rates(study, steps=4, **train):
    run = dry_run(fork("other", **{"resume_from": "gpt@20", "max_steps": 40} | train), study.cluster, ())
    training = resolve(run)
    optimizer = training.under(
        new_identity(run, training, trained_on(visible(run), str(study.dir)))
    ).recipe.optimizer
    return [optimizer.rate(21 + n) for n in range(steps)]


def test_a_fork_warms_up_again_from_its_parents_rate(family):
    rates = first_rates(family[0], optimizer={"lr": 0.002, "warmup_steps": 24})
    assert rates == pytest.approx([0.0008, 0.0012, 0.0016, 0.002])


def test_the_arm_of_a_sweep_that_has_the_parents_rate_starts_like_the_others(family):
    sweep = fork(resume_from="gpt@20", max_steps=40)
    sweep.sweep = SweepSettings(vary={"train.optimizer.lr": [0.003, 0.004]})
    arms = [each.train.model_dump(exclude_unset=True) for each in members_of(sweep)]
    assert [first_rates(family[0], 1, **arm)[0] for arm in arms] == pytest.approx([0.003, 0.004], rel=0.01)
    assert first_rates(family[0], 1, optimizer={"lr": 0.004}) == pytest.approx([0.0004], rel=0.01)


def test_a_recipe_file_changes_only_the_keys_that_it_has(family, tmp_path):
    keys = {"global_batch_size": 8, "micro_batch_size": 2, "max_steps": 30, "optimizer": {"schedule": "wsd"}}
    (tmp_path / "cool.yaml").write_text(json.dumps(keys))
    recipe, parents = resolved(family[0], recipe=str(tmp_path / "cool.yaml"))[1], resolved(family[0])[1]
    assert (recipe.optimizer.schedule, recipe.optimizer.lr, recipe.split) == ("wsd", 0.004, parents.split)


def test_another_base_model_is_refused_as_it_would_be_ignored(family):
    with pytest.raises(Mistake, match="a fork goes on with its parent's weights"):
        run_pipeline(fork("other", resume_from="gpt@10", init_from="gpt@20"), family[0].cluster)
