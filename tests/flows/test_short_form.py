"""What the short form's fields stand for. test_ui.py fills them in."""

import pytest

from jobs.contract.errors import Mistake

pytestmark = pytest.mark.slow
RUN_FILE = "name: theirs\ndata: {source: /old}\ntrain: {recipe: gpt3/126m, nodes: 4, max_steps: 9, seed: 1}"


@pytest.fixture
def settings_of():
    from flows.short_form import settings_of

    return settings_of


@pytest.mark.parametrize("pasted", [True, False])
def test_only_the_fields_that_were_filled_in_go_over_the_run_file(settings_of, tmp_path, pasted):
    (tmp_path / "run.yaml").write_text(RUN_FILE)
    run_file = RUN_FILE if pasted else f" {tmp_path}/run.yaml\n"
    settings = settings_of("007: ü #1\n", "/a b.jsonl\r\n\n/c,d\n", steps=20, run_file=run_file)
    assert (settings.name, settings.data.source) == ("007: ü #1", ["/a b.jsonl", "/c,d"])
    train = settings.train
    assert (train.recipe, train.nodes, train.max_steps, train.seed) == ("gpt3/126m", 4, 20, 1)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": " "}, "Give the run a name"),
        ({"name": "../up"}, "names a folder"),
        ({"name": "a", "run_file": "train: {max_step: 5}"}, 'Did you mean "max_steps"'),
        ({"name": "a", "run_file": "train:\n\tnodes: 2"}, "^run_file, line 2: .* not tabs"),
        ({"name": "a", "run_file": "gone.yaml"}, "gone.yaml doesn't exist"),
    ],
)
def test_a_wrong_field_is_named(settings_of, fields, words):
    with pytest.raises(Mistake, match=words):
        settings_of(**fields)


def test_a_pasted_address_is_stored_without_its_signature():
    from flows.short_form import train_a_model

    stored = train_a_model.serialize_parameters({"run_file": "data:\n  source: https://host/a?sig=hunter2\n"})
    assert stored == {"run_file": "data:\n  source: https://host/a?[secret]\n"}


def test_the_sweeps_form_takes_the_example_in_its_hint_and_a_run_file():
    from flows.hooks import with_grid
    from flows.pretrain import sweep

    hint = sweep.parameters.properties["grid"]["description"]
    settings = with_grid("name: gpt\nsweep: {at_once: 3}", hint[hint.index("{") : -1])
    assert (settings.name, settings.sweep.at_once) == ("gpt-sweep", 3)
    assert settings.sweep.vary == {"train.optimizer.lr": [3e-4, 6e-4]}
