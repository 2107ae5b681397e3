"""Named corpora, curated and trained on, as a user runs them on the mock."""

import gzip
import json
import random
import re
import shutil
from pathlib import Path

import pytest

from benchmarks.planted_pairs import planted
from flows.cli.common import whole_run
from flows.pipeline import run_pipeline
from flows.run_file import read_run_file
from jobs.contract.errors import Mistake
from tasks.settings import RunSettings
from tests.conftest import wait_for
from tests.data.curation.support import PROSE
from tests.data.support import assert_holds, jsonl, right_ids, save, small_tokenizer
from tests.runs.study import TRAINING, in_the_background, weights_of, write_text
from tests.train.samples import small_training

pytestmark = pytest.mark.slow
SCAN = "jobs.data.curation.scan"


@pytest.fixture
def corpora(study):
    """The documents of each corpus that curation keeps, and the run file's `data`."""
    chance, folder = random.Random(0), study.folder
    (one, near), (two, _), (three, _) = (planted(chance, 0.92, 0.99, (200,)) for _ in range(3))
    save(folder / "web/a/part-0.jsonl", jsonl([one, "<b>SPAM</b> offer", two]))
    save(folder / "web/b/part-0.jsonl", jsonl([near, one.upper(), f"Quiz: {PROSE}", "short"]))
    save(
        folder / "code.json.gz",
        gzip.compress(json.dumps([{"content": text} for text in ("x = 1", two, three)]).encode()),
    )
    save(folder / "bench.jsonl", json.dumps({"question": PROSE}).encode())
    save(folder / "settings/keep.py", b"def keep(text):\r\n    return 'SPAM' not in text\r\n")
    data = {
        "tokenizer": str(save(folder / "tokenizer.json", small_tokenizer().encode())),
        "curate": {"filters": ["length:10-", "keep.py:keep"], "decontaminate": [str(folder / "bench.jsonl")]},
        "corpora": {
            "web": {"source": str(folder / "web")},
            "code": {"source": str(folder / "code.json.gz"), "text_field": "content", "filters": []},
        },
    }
    return [one, two, "x = 1", three], data


def run_file(study, data, **keys):
    content = {"name": "gpt", "stages": ["download", "extract", "tokenize"], "data": data, **keys}
    return save(study.folder / "settings/run.yaml", json.dumps(content).encode())


def pretrain(study, path):
    return run_pipeline(read_run_file(path)[0], study.cluster)


def test_curated_corpora_give_the_tokens_of_what_is_kept_and_are_shared(study, corpora, command):
    kept, data = corpora
    first = pretrain(
        study, run_file(study, data | {"corpora": {"web": data["corpora"]["web"]}}, name="alone")
    )
    state = pretrain(study, run_file(study, data, evaluate={"tasks": ["hellaswag"]}))
    outputs, prefixes = state.stages["curate"].outputs, state.stages["tokenize"].outputs["prefixes"]
    assert (outputs["documents"], outputs["kept"]) == (10, 4)
    assert outputs["removed"] == {
        "exact": 2,
        "near": 1,
        "filtered": 2,
        "contaminated": 1,
        "language": 0,
        "quality": 0,
    }
    assert outputs["corpora"]["code"]["removed"]["exact"] == 1
    assert_holds(prefixes, right_ids(small_tokenizer(), kept))
    # The corpus that was added at the end changed nothing of the first.
    assert (prefixes[:1], len(study.starts(SCAN))) == (first.stages["tokenize"].outputs["prefixes"], 3)
    report = Path(state.report).read_text()
    assert all(text in report for text in ("repeats web: a/part-0.jsonl", "&lt;b&gt;SPAM", "bench.jsonl"))
    assert not any(kept[0].encode() in path.read_bytes() for path in study.workdir.glob("data/[sdm]*/*/0*"))

    # By name, it needs neither the user's filter nor the intermediates.
    command("clean", "--yes")
    assert not list(study.workdir.glob("data/matches/*"))
    (study.folder / "settings/keep.py").unlink()
    before = study.starts("jobs")
    with whole_run(Path("gpt"), "cluster.yaml", []) as (settings, cluster):
        assert run_pipeline(settings, cluster).stages["curate"].outputs == outputs
    assert study.starts("jobs") == before

    # A shard whose work is lost is the only one that is done again.
    for lost in [
        *study.workdir.glob("data/signatures/*/00001.keys"),
        *study.workdir.glob("data/drops/*/00001.drops"),
    ]:
        lost.unlink()
    shutil.rmtree(study.workdir / "data/tokens")
    assert_holds(
        pretrain(study, run_file(study, data)).stages["tokenize"].outputs["prefixes"],
        right_ids(small_tokenizer(), kept),
    )
    assert len(study.starts(SCAN)) == 4


@pytest.mark.parametrize(
    ("assignment", "problem"),
    [
        ("data.curate.filters=[gofer]", 'Did you mean "gopher"'),
        ("data.curate.filters=[absent.py:keep]", "can't read .*absent.py"),
        ("data.curate.filters=[settings/keep.py:kep]", 'has no function "kep"'),
        ("data.curate.decontaminate=[./bench.json]", "bench.json doesn't exist.*bench.jsonl"),
        ("data.corpora.web.source=./wbe", "data.corpora.web.source: .*wbe doesn't exist"),
        ("data.source=pile", "give source, shards and sha256 under each corpus"),
        ("data.corpora.web.weight=3", "data.corpora.code has no weight"),
        ("train.phases=[{from_step: 5, weights: {cod: 1}}]", 'Did you mean "code"'),
        ("train.phases=[{from_step: 5, weights: {code: 0}}]", "above 0"),
        ("train.weights=1,2", "Give each of data.corpora a weight"),
    ],
)
def test_bad_settings_are_refused_before_any_job(study, corpora, command, assignment, problem):
    path = run_file(study, corpora[1], stages=["download", "tokenize", "train"])
    assert re.search(problem, " ".join(command("pretrain", path, "--set", assignment, code=1).split()))
    assert not study.starts("jobs")


def test_a_dry_run_shows_every_job_and_the_mixture(study, corpora, command):
    path = run_file(study, corpora[1], stages=["download", "tokenize", "train"])
    shown = command("pretrain", path, "--dry-run")
    assert all(f"jobs.data.curation.{name}" in shown for name in ("benchmarks", "scan", "match", "confirm"))
    assert "web: weight" in shown


def test_a_live_run_takes_an_edited_phase_and_a_new_corpus(study):
    folder = study.folder
    sources = {
        name: str(save(folder / f"{name}.jsonl", jsonl([PROSE[at:]] * 99)))
        for at, name in enumerate(("b", "c"))
    }
    corpora = {"a": {"source": str(study.text), "weight": 70}, "b": {"source": sources["b"], "weight": 30}}
    tokenizer = str(save(folder / "tokenizer.json", small_tokenizer().encode()))

    def run(name, corpora, step, weights):
        phases = [{"from_step": step, "weights": weights}]
        train = small_training(nodes=1, max_steps=80, checkpoint_every=10, phases=phases)
        keys = study.keys() | {
            "name": name,
            "data": {"corpora": corpora, "tokenizer": tokenizer},
            "train": train,
        }
        return run_pipeline(RunSettings(**keys), study.cluster)

    wider, weights = corpora | {"c": {"source": sources["c"]}}, {"b": 1, "c": 3}
    straight = run("straight", wider, 40, weights)
    outputs = straight.stages["train"].outputs
    total = sum((tokens := outputs["tokens_by_corpus"]).values())
    assert {name: count / total for name, count in tokens.items()} == pytest.approx(
        {"a": 0.35, "b": 0.275, "c": 0.375}, abs=0.005
    )
    losses = outputs["validation_loss_by_corpus"]
    assert losses.keys() == set("abc")
    assert outputs["validation_loss"] == pytest.approx(0.7 * losses["a"] + 0.3 * losses["b"])
    assert "epochs" in Path(straight.report).read_text()

    study.hold(TRAINING)
    with in_the_background(lambda: run("gpt", corpora, 60, {"a": 1})) as earlier:
        wait_for(lambda: any("/gpt/" in line for line in study.starts(TRAINING)))
        with in_the_background(lambda: run("gpt", wider, 40, weights)) as edited:
            wait_for(lambda: '"c"' in (study.dir / "train/phases.json").read_text())
            study.hold()
    assert "another flow has taken this run over" in str(earlier[0])
    assert edited[0].stages["train"].outputs["tokens_by_corpus"] == tokens
    assert weights_of(edited[0]) == weights_of(straight)

    with pytest.raises(Mistake, match="weights after step 40 differ"):
        run("gpt", wider, 50, weights)
    write_text(Path(sources["c"]))
    with pytest.raises(Mistake, match=r"data\.corpora\.c has changed"):
        run("gpt", wider, 40, weights)
