"""The torch engine as one rank, inside the test's own process."""

import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from jobs.contract.errors import Mistake, TransientError
from jobs.contract.recipe import ModelShape
from jobs.contract.train_settings import TrainSettings
from jobs.train.checkpoints import store
from tasks.recipes.files import recipe_names
from tasks.train.recipes import resolve_recipe
from tests.conftest import unavailable
from tests.train.samples import events_in, largest_difference

pytestmark = pytest.mark.slow

PARAMETERS = {
    "tiny": 6_521_152,
    "gpt3/126m": 125_262_336,
    "gpt3/5b": 5_047_558_144,
    "gpt3/7b_improved": 6_838_296_576,
    "gpt3/20b": 20_256_509_952,
    "gpt3/175b": 174_604_836_864,
    "llama/180m": 172_837_632,
    "llama3/8b": 8_030_261_248,
    # These are the counts of the published models. OLMo's includes its padding.
    "llama3/70b": 70_553_706_496,
    "olmo3/7b": 7_298_617_344,
    "qwen3/0.6b": 596_049_920,
    "qwen3/1.7b": 1_720_574_976,
    "qwen3/4b": 4_022_468_096,
    "qwen3/8b": 8_190_735_360,
    "qwen3/30b-a3b": 30_532_122_624,
}


def kept_steps(folder):
    return [checkpoint.step for checkpoint in store.kept(f"{folder}/checkpoints")]


def losses(capsys):
    return [event["loss"] for event in events_in(capsys.readouterr().out, "step")]


@pytest.mark.parametrize("name", sorted(set(recipe_names()) - {"finetune"}))
def test_each_recipe_builds_on_the_meta_device(name):
    from jobs.train.model.build import build_on_meta

    shape = resolve_recipe(TrainSettings(recipe=name)).model
    parameters = list(build_on_meta(shape, shape.vocab_size, eod_id=0).parameters())
    assert all(parameter.is_meta for parameter in parameters)
    assert sum(parameter.numel() for parameter in parameters) == PARAMETERS[name]
    assert shape.parameters(shape.vocab_size) == PARAMETERS[name]


def test_an_unknown_model_type_is_named():
    from jobs.train.model.build import build_on_meta

    with pytest.raises(Mistake, match='Did you mean "mistral"'):
        build_on_meta(ModelShape(config={"model_type": "mistrall"}), 100, 0)


def test_an_old_torch_is_refused_and_nvidias_build_of_the_oldest_is_not(engine, monkeypatch):
    import torch

    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1+cu126"))
    with pytest.raises(Mistake, match=r"needs torch 2\.8 or newer"):
        engine()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.8.0a0+5228986c39.nv25.06"))
    assert engine(max_steps=1).steps == 1


def test_the_chunked_loss_has_the_gradients_of_the_plain_one(monkeypatch):
    import torch

    from jobs.train.model import loss

    monkeypatch.setitem(loss._LOGITS_AT_ONCE, "cpu", 11 * 4)
    torch.manual_seed(0)
    inputs = torch.randn(3, 7, 5, requires_grad=True), torch.randn(11, 5, requires_grad=True)
    labels = torch.randint(11, (3, 7)).index_fill(0, torch.tensor([1]), loss.IGNORED)
    ours = loss.OutputLoss(compiled=False)(*inputs, labels)
    plain = torch.nn.functional.cross_entropy((inputs[0] @ inputs[1].T).mT, labels, reduction="sum")
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(torch.autograd.grad(ours / 3, inputs), torch.autograd.grad(plain / 3, inputs))


def test_sigterm_saves_and_the_resume_is_exact_even_with_dropout(engine, tmp_path):
    model = {"architecture": "gpt", "dropout": 0.2}
    whole = engine("whole", model=model)
    with pytest.raises(TransientError, match="saved step 2") as raised:
        engine(model=model, on_step=lambda: os.kill(os.getpid(), signal.SIGTERM))
    resumed = engine(model=model)
    assert (raised.value.cause, kept_steps(tmp_path / "run")) == ("preempted", [2, 6])
    assert largest_difference(whole.checkpoint.path, resumed.checkpoint.path) == 0
    assert (resumed.first_loss, resumed.final_loss) == (whole.first_loss, whole.final_loss)


def test_it_saves_and_stops_before_the_time_limit(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("PF_DEADLINE", str(time.time() + 1))
    with pytest.raises(TransientError, match="near its time limit") as raised:
        engine()
    assert (raised.value.cause, kept_steps(tmp_path / "run")) == ("timed_out", [1])


def test_max_time_ends_it_for_good_with_a_checkpoint(engine, tmp_path):
    first = engine(max_time=0.5, max_steps=10**6)
    assert kept_steps(tmp_path / "run")[-1] == first.steps < 10**6
    assert engine(max_time=0.5, max_steps=10**6).checkpoint == first.checkpoint


def test_checkpoints_by_time_are_pruned(engine, tmp_path):
    engine(checkpoint_every="0.01s", keep_checkpoints=2, split=[1, 0, 0], on_step=lambda: time.sleep(0.02))
    assert kept_steps(tmp_path / "run") == [5, 6]


def test_a_save_runs_no_validation_and_the_best_step_is_kept(engine, tmp_path, capsys, monkeypatch):
    from jobs.train.engines.torch.loop import _TorchTrainee

    scripted, summed = iter([3.0, 2.0, 1.0, 4.0, 5.0]), _TorchTrainee.summed_losses

    def as_scripted(*given):
        value = next(scripted)
        return (0 * loss + value for loss in summed(*given))

    monkeypatch.setattr(_TorchTrainee, "summed_losses", as_scripted)
    settings = {"checkpoint_every": 2, "validate_every": 3, "keep_checkpoints": 2}
    engine(max_steps=9, **settings)
    engine(max_steps=14, **settings)
    output = capsys.readouterr().out
    assert [event["step"] for event in events_in(output, "validation")] == [3, 6, 9, 12, 14]
    assert [event["step"] for event in events_in(output, "checkpoint")] == [2, 3, 4, 6, 8, 9, 10, 12, 14]
    assert kept_steps(tmp_path / "run") == [9, 12, 14]


def test_a_save_for_the_best_loss_pushes_out_no_other(engine, tmp_path):
    engine(max_steps=7, checkpoint_every=4, validate_every=1, keep_checkpoints=2, optimizer={"lr": 3e-3})
    assert kept_steps(tmp_path / "run") == [4, 7]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("__0_0.distcp", flip_a_bit),
        (".metadata", Path.unlink),
        ("checkpoint.json", lambda path: path.write_text('{"st')),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(engine, tmp_path, capsys, name, harm):
    first = engine(checkpoint_every=3)
    checkpoints = tmp_path / "run/checkpoints"
    harm(checkpoints / "step-00000006" / name)
    (checkpoints / ".unfinished-left-by-a-kill").mkdir()
    capsys.readouterr()
    again = engine(checkpoint_every=3)
    output = capsys.readouterr().out
    assert events_in(output, "resumed")[0]["step"] == 3
    assert "Passing over step-00000006" in events_in(output, "note")[0]["text"]
    assert again.final_loss == first.final_loss
    assert [name[:13] for name in sorted(os.listdir(checkpoints))] == [
        "damaged-step-",
        "step-00000003",
        "step-00000006",
    ]


def test_it_does_not_start_over_when_every_checkpoint_is_damaged(engine, tmp_path):
    engine(checkpoint_every=3)
    for path in tmp_path.glob("run/checkpoints/*/*.distcp"):
        flip_a_bit(path)
    with pytest.raises(Mistake, match="Every checkpoint"):
        engine()
    assert kept_steps(tmp_path / "run") == [3, 6]


def test_a_loss_that_is_not_finite_stops_and_keeps_the_last_good_checkpoint(engine, tmp_path):
    engine(max_steps=2)
    with pytest.raises(Mistake, match=r"(?s)isn't finite.*step 2 is kept.*resume_from=run@2"):
        engine(optimizer={"lr": 1e30}, max_steps=50)
    assert kept_steps(tmp_path / "run") == [2]


def test_a_fork_goes_on_from_its_step_and_can_skip_batches(engine, tmp_path, capsys):
    # With a rate near 0 the weights stand still, so a loss tells which batch was taken.
    still = {"optimizer": {"lr": 1e-20}, "checkpoint_every": 2}
    engine("parent", **still)
    parent, fork = losses(capsys), store.kept(str(tmp_path / "parent/checkpoints"))[0]
    engine(fork=fork, resume_from="parent@2", skip_batches=2, max_steps=3, **still)
    engine(fork=fork, resume_from="parent@2", skip_batches=2, max_steps=4, **still)
    assert losses(capsys) == parent[4:]
    with pytest.raises(Mistake, match="another shape"):
        engine("wider", fork=fork, model={"hidden": 64})


def test_metrics_reach_tensorboard_and_wandb(engine, tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    engine(wandb={"project": "tests"}, gpu_tflops=1)
    output = capsys.readouterr().out
    tensorboard = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    names = {
        "loss",
        "validation_loss",
        "lr",
        "grad_norm",
        "seconds",
        "tokens_per_second",
        "mfu",
        "seconds_left",
        "peak_memory_gib",
    }
    names |= {f"validation_loss_by_position/{band}" for band in ("0-0", "1-1", "2-3", "4-7", "8-15")}
    assert set(tensorboard.Tags()["scalars"]) == names
    assert [s.value for s in tensorboard.Scalars("loss")] == pytest.approx(
        [e["loss"] for e in events_in(output, "step")]
    )
    (offline,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert all(name.encode() in offline.read_bytes() for name in names)
    assert not events_in(output, "note")


@pytest.mark.thorough
def test_the_compiled_and_fused_path_matches_the_plain_one(engine, capsys):
    from torch._dynamo.utils import counters

    if not shutil.which("c++"):
        unavailable("torch.compile needs a C++ compiler on CPUs.")
    settings = {"model": {"kv_heads": 2}, "split": [1, 0, 0], "activation_checkpointing": True}
    engine("plain", **settings)
    plain = losses(capsys)
    counters.clear()
    engine("tuned", compile=True, **settings)
    np.testing.assert_allclose(losses(capsys), plain, rtol=0, atol=1e-5)
    # One graph serves every block, and one the loss.
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (2, {})


def test_the_result_vouches_for_the_size_of_its_checkpoints_record(engine):
    trained = engine(max_steps=1)
    record = Path(trained.checkpoint.path, "checkpoint.json")
    assert trained.sizes()[str(record)] == record.stat().st_size


def test_skips_are_passed_over_once_and_a_fork_keeps_its_place_after_them(engine, tmp_path, capsys):
    still = {"optimizer": {"lr": 1e-20}, "checkpoint_every": 2}
    engine("whole", max_steps=8, **still)
    whole = losses(capsys)
    for steps in (2, 4):
        trained = engine(max_steps=steps, skips={2: 1, 4: 2}, **still)
    engine("fork", fork=trained.checkpoint, max_steps=5, **still)
    assert losses(capsys) == [whole[index] for index in (0, 2, 3, 6, 7)]
    assert trained.checkpoint.skips == {2: 1, 4: 2}


@pytest.fixture
def garbage(monkeypatch):
    """The batches of steps 61 to 68 are noise."""
    from jobs.train.data.sequences import _Mapped

    read = _Mapped.__getitem__

    def reading(self, number):
        return (
            np.random.default_rng(number).integers(200, size=17)
            if 60 <= number // 8 < 68
            else read(self, number)
        )

    monkeypatch.setattr(_Mapped, "__getitem__", reading)
    return {"max_steps": 80, "spike_steps": 8, "optimizer": {"lr": 0.01}, "checkpoint_every": 2}


def test_a_lasting_spike_is_only_told_of_by_default(engine, garbage, capsys):
    assert engine(**garbage).steps == 80
    log = capsys.readouterr().out
    assert [event["step"] for kind in ("spike", "batch") for event in events_in(log, kind)] == [61, 61]


@pytest.mark.thorough
def test_a_spike_is_rolled_back_past_a_save_that_fell_within_it(engine, garbage, tmp_path):
    settings = garbage | {"on_spike": "roll_back"}
    steps = iter(range(1, 100))
    with pytest.raises(TransientError, match="saved step 63"):
        engine(on_step=lambda: next(steps) == 62 and os.kill(os.getpid(), signal.SIGTERM), **settings)
    with pytest.raises(Mistake, match=r"(?s)since step 61.*resume_from=run@58") as raised:
        engine(**settings)
    assert raised.value.evidence == {"step": 60, "batches": 9}
    rolled, straight = (engine(name, skips={60: 9}, **settings) for name in ("run", "straight"))
    assert largest_difference(rolled.checkpoint.path, straight.checkpoint.path) == 0
    assert len(list(tmp_path.glob("run/checkpoints/rolled-back-*"))) == 2


def test_a_straggler_is_named_once_it_lasts_and_is_worth_a_restart_once_it_has_cost_one():
    from jobs.train.recovery.stragglers import Standings

    def follow(windows, left=100):
        standings = Standings(["a", "a", "b", "b", "c", "c"], slow=1.2)
        return [found and tuple(found) for times in windows for found in [standings.add(times, 10, left, 18)]]

    even, slow = [1, 1.1, 1, 1, 0.9, 1], [1, 1, 1, 2, 1, 1]
    assert follow([slow, slow, even, slow, slow]) == [None] * 5
    assert follow([slow] * 4) == [None, None, ("b", 3, 2, False), ("b", 3, 2, True)]
    assert follow([slow] * 4, left=3)[-1] == ("b", 3, 2, False)
    assert follow([[2] * 6] * 4) == [None] * 4
