"""The run files of the manual and the examples have the data, rate and length that they seem to."""

import json
import re
from pathlib import Path

import pytest

from blocks.parsing import with_assignments
from blocks.slurm.settings import SlurmSettings
from blocks.yaml_file import read_yaml
from flows.pipeline import run_pipeline
from tasks.runs.opening import dry_run
from tasks.settings import RunSettings
from tasks.train.resolve import resolve
from tests.model.peers import assert_read_alike, in_transformers_4, llama_cpp
from tests.train.fine_tuning.samples import load, steps_of

PROJECT = Path(__file__).parents[2]
GPUS = SlurmSettings(workdir="/fsx/runs", gpus_per_node=8, python="python3", ssh={"host": "login"})
EXPECTED = {
    "dgx-cloud": ("synthetic", 1e-4, 2000),
    "hyperpod": ("synthetic", 3e-4, 1000),
    "kubernetes": ("pile", 1.6e-4, 200),
    "parallelcluster": ("pile", 1.4e-4, 100),
    "alignment-0": ("/fsx/pairs.jsonl", 1e-6, "1 epochs"),
    "alignment-1": ("/fsx/problems.jsonl", 1e-6, "1 epochs"),
    "engines-0": ("pile", 9e-5, 75_000),
    "engines-1": ("pile", 3e-4, 300_000),
    "engines-2": ("pile", 3e-4, 1000),
    "engines-3": ("synthetic", 1e-4, 300_000),
    "fine-tuning-0": ("/fsx/chats/*.jsonl", 2e-4, "3 epochs"),
    "fine-tuning-1": ("/fsx/texts/*.jsonl", 3e-4, 50_000),
    "fine-tuning-3": ("/fsx/chats.jsonl", 2e-5, "1 epochs"),
    "mixtures-0": ("web code books", 6e-4, 60_000),
    "training-0": ("pile", 3e-4, 600_000),
    "training-1": ("pile", 1.5e-3, 19_074),
    "training-2": ("pile", 2.5e-3, 6561),
    "tutorial-2": ("/shared/me/texts/*.jsonl", 7e-3, 100),
}
FORKS = {"fine-tuning-2", "recovery-2", "training-3"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Every run file, by its example's name, or by its page and its place there."""
    found = {
        path.name.partition(".")[0]: read_yaml(path) for path in PROJECT.glob("data/examples/*.run.yaml")
    }
    scratch = tmp_path_factory.mktemp("blocks") / "block.yaml"
    for page in (PROJECT / "README.md", *PROJECT.glob("docs/*.md")):
        for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)):
            scratch.write_text(block)
            found[f"{page.stem}-{number}"] = read_yaml(scratch)
    return found


def python_of(page):
    return re.findall(r"```python\n(.*?)```", (PROJECT / f"docs/{page}.md").read_text(), re.DOTALL)


def test_no_run_file_that_trains_a_model_is_left_out(files):
    """The other blocks are parts of a run file, or train with the user's own script."""
    chooses = {"recipe", "model", "init_from", "resume_from"}
    assert {name for name, keys in files.items() if chooses & keys.get("train", {}).keys()} == {
        *EXPECTED,
        *FORKS,
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_each_resolves_to_its_data_rate_and_length(files, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(python_of("alignment")[0])
    run = dry_run(RunSettings(**files[name]), GPUS, ())
    data, training = run.settings.data, resolve(run)
    length = f"{training.epochs:g} epochs" if training.epochs else training.recipe.max_steps
    assert (" ".join(data.corpora) or data.source, training.recipe.optimizer.lr, length) == EXPECTED[name]


def shrunk(study, keys, *assignments, runs=True):
    """Runs it with a thousandth of the steps that it names."""
    text = re.sub(r'(@|_steps": |_every": )(\d+)000', r"\1\2", json.dumps(keys))
    usual = ("train.nodes=1", "stages=download,tokenize,train,convert,export", "export.formats=gguf")
    own = with_assignments(json.loads(text), [*usual, *assignments])
    (study.folder / f"{own['name']}.yaml").write_text(json.dumps(own))
    return runs and run_pipeline(RunSettings(**own), study.cluster)


def small(study):
    return (
        f"data={json.dumps({'source': str(study.text), 'tokenizer': 'train', 'vocab_size': 300})}",
        "train.model={layers: 2, hidden: 32, heads: 2, kv_heads: 2, ffn: 64, context: 32, init_std: 0.1}",
        *("train.global_batch_size=8", "train.micro_batch_size=8", "train.split=[8, 1, 1]"),
        "stages=download,tokenize,train",
    )


@pytest.mark.slow
def test_a_fork_past_bad_batches_keeps_its_parents_data_and_rate(study, files):
    parent = files["training-0"] | {"train": files["training-0"]["train"] | {"wandb": {}}}
    shrunk(study, parent, *small(study), "train.max_steps=44", "train.checkpoint_every=41")
    forked = shrunk(study, files["recovery-2"], "stages=download,tokenize,train")
    assert forked.stages["tokenize"].status == "cached"
    theirs, ours = steps_of(study, "gpt-126m")[41:], steps_of(study, "gpt-126m-b")
    assert [(each["step"], each["lr"]) for each in ours] == [(each["step"], each["lr"]) for each in theirs]
    assert ours[0]["loss"] != theirs[0]["loss"]


@pytest.mark.slow
def test_a_model_is_pretrained_cooled_tuned_and_aligned_and_then_answers_and_stops_everywhere(
    study, files, command, prefect_server
):
    from transformers import AutoTokenizer

    from tests.model.read_elsewhere import reading

    shrunk(study, files["fine-tuning-1"], *small(study))
    cooled = shrunk(study, files["fine-tuning-2"], "stages=download,tokenize,train")
    assert cooled.stages["tokenize"].status == "cached"
    assert [each["lr"] for each in steps_of(study, "cooled")] == pytest.approx(
        [2.325e-4, 1.65e-4, 9.75e-5, 3e-5]
    )

    chats = [{"prompt": f"job {number}", "completion": "the node waits"} for number in range(60)]
    (source := study.folder / "chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in chats))
    # A model of this size learns nothing at a real one's rate.
    shrunk(study, files["fine-tuning-3"], f"data.source={source}", "train.optimizer.lr=0.01")
    pairs = [{"prompt": f"job {number}", "chosen": "the node waits", "rejected": "a"} for number in range(9)]
    (source := study.folder / "pairs.jsonl").write_text("".join(json.dumps(each) + "\n" for each in pairs))
    shrunk(study, files["alignment-0"], f"data.source={source}", "train.max_steps=3", runs=False)
    # The flow finds the first three trained.
    exec(python_of("alignment")[-1], names := {})
    names["chain"]("cluster.yaml")
    command("fetch", "aligned", "--model")
    command("fetch", "aligned", "--format=gguf")

    folder, question = study.folder / "aligned-model", [{"role": "user", "content": "job 7"}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    asked = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    written = load(folder).generate(**asked, max_new_tokens=20)[0, asked.input_ids.shape[1] :]
    assert tokenizer.decode(written) == "the node waits<|im_end|>"
    assert_read_alike(*in_transformers_4(folder), reading(folder))
    with llama_cpp(study.folder / "aligned-gguf") as ask:
        [choice] = ask("/v1/chat/completions", messages=question, temperature=0, max_tokens=20)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("the node waits", "stop")
