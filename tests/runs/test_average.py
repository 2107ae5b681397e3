"""`average`, against the mean of the models that `convert` gives."""

import shutil
from pathlib import Path

import pytest

from jobs.contract.errors import Mistake
from tasks.runs.comparison_table import table_of
from tests.runs.study import Study
from tests.train.fine_tuning.samples import load, logits_apart, tune

pytestmark = pytest.mark.slow
TO_TRAIN = "stages=download,tokenize,train"
QUICK = ("--set", "export.formats=huggingface", "--json")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, text, preloaded_python):
    """A run with steps 10, 20 and 30, its fork with another RoPE base, and a stranger."""
    study = Study(tmp_path_factory.mktemp("trained"), text, preloaded_python)
    study.run(TO_TRAIN, "train.max_steps=30", "train.keep_every=10", "export.upload=s3://bucket/models")
    study.run(
        TO_TRAIN, "name=rope", "train.resume_from=gpt@10", "train.max_steps=11", "train.model.rotary_base=99"
    )
    study.run(TO_TRAIN, "name=fork", "train.resume_from=gpt@20", "train.max_steps=32", "train.seed=5")
    study.run(TO_TRAIN, "name=stranger", "train.max_steps=11", "train.seed=5")
    return study


def outputs(summary, stage):
    return summary["stages"][stage]["outputs"]


def test_the_mean_is_a_model_like_any_other(trained, study, command):
    import torch

    study.copy(trained)
    parts = ("fork", "gpt@10", "gpt@30")
    summary = command("average", *parts, "--name", "mean", *QUICK)
    assert (summary["status"], outputs(summary, "convert")["step"]) == ("done", 32)
    assert "upload" not in outputs(summary, "export")
    assert not list(study.workdir.glob("*/checkpoints/.*"))
    scored = [command("evaluate", part, "--json") for part in parts]
    weights = [load(outputs(each, "convert")["model_dir"]).state_dict() for each in scored]
    mean = load(outputs(summary, "export")["huggingface"])
    for name, tensor in mean.state_dict().items():
        torch.testing.assert_close(tensor, sum(each[name] for each in weights) / 3)
    assert outputs(summary, "evaluate")["loss"] < outputs(scored[1], "evaluate")["loss"]
    card = Path(outputs(summary, "convert")["model_dir"], "README.md").read_text()
    assert "the mean of gpt@10, gpt@30, fork@32" in card

    assert command("average", *parts, "--name", "mean", *QUICK)["status"] == "done"
    assert len(study.starts("jobs.model.average")) == 1
    assert "not this average" in command("average", *parts[1:], "--name", "mean", code=1)

    # It needs nothing of its sources any more.
    for name in ("gpt", "fork"):
        shutil.rmtree(study.workdir / name)
    assert command("status", "mean", "--json")["status"] == "done"
    assert outputs(command("evaluate", "mean", "--json"), "evaluate") == outputs(summary, "evaluate")
    with pytest.raises(Mistake, match="is an average, which can't be trained on"):
        study.run("name=mean")
    with pytest.raises(Mistake, match=r"Use train\.init_from instead"):
        study.run("name=other", "train.resume_from=mean")
    tuned = tune(study, "mean", name="tuned", max_steps=1, optimizer={"lr": 1e-12})
    assert logits_apart(load(tuned["convert"].outputs["model_dir"]), mean) < 1e-4


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["gpt@10"], "two or more"),
        (["gpt", "gpt@30"], "gpt@30 is named twice"),
        (["gpt@10", "gpt@15"], "no checkpoint of step 15. The run has steps 10, 20, 30"),
        (["gpt@10", "gtp@20"], 'Did you mean "gpt"'),
        (["gpt@10", "rope"], "train.model.rotary_base was 10000.0 and is now 99"),
        (["gpt@10", "stranger"], "each trained from random weights"),
        (["gpt@10", "gpt@20", "--set", "train.max_steps=5"], "no use for train.max_steps"),
        (["gpt@10", "gpt@20", "--set", "evaluate.at_most={los: 3}"], '"los" is not a result'),
    ],
)
def test_what_has_no_mean_is_refused_before_any_job(trained, study, command, words, said):
    study.copy(trained)
    assert said in " ".join(command("average", *words, "--name", "mean", code=1).split())
    assert not (study.workdir / "mean").exists()


def test_another_run_is_never_written_to_and_a_flipped_bit_is_found(trained, study, command):
    study.copy(trained)
    assert "not this average" in command("average", "gpt@10", "gpt@20", "--name", "stranger", code=1)
    [weights] = (study.dir / "checkpoints/step-00000010").glob("*.distcp")
    content = bytearray(weights.read_bytes())
    content[len(content) // 2] ^= 1
    weights.write_bytes(content)
    assert "is damaged" in command("average", "gpt@10", "gpt@20", "--name", "mean", code=1)
    assert (
        command("average", "gpt@30", "gpt@20", "--name", "mean", "--set", "stages=convert", "--json")[
            "status"
        ]
        == "done"
    )


def test_a_dry_run_refuses_what_the_run_would(trained, study, command):
    study.copy(trained)
    fork = ("--set", "name=other", "--set", "train.resume_from=gpt@10", "--dry-run")
    assert "the state of adamw" in command("pretrain", *fork, "--set", "train.optimizer.name=muon", code=1)
    real = command("pretrain", "gpt", "--set", "train.max_steps=40", "--dry-run", "--json")["plan"]
    dry = command("pretrain", *fork, "--set", "train.max_steps=40", "--json")
    assert dry["plan"]["parameters"] == real["parameters"]
    shorter = ("--set", "train.max_steps=5", "--dry-run")
    assert "at step 30 already" in command("pretrain", "gpt", *shorter, code=1)


def test_compare_says_which_step_was_evaluated(trained, study, command):
    study.copy(trained)
    study.run("stages=convert,evaluate", "train.max_steps=30")
    study.run(TO_TRAIN, "train.max_steps=32")
    [row, _] = rows = command("compare", "gpt", "fork", "--json")["runs"]
    assert (row["step"], row["evaluated_step"]) == (32, 30)
    assert table_of(rows)[0]["evaluated at step"] == 30
