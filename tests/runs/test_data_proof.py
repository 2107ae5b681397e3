"""Better data, and what a model was made from, as a user runs them on the mock."""

import hashlib
import json
import random
import sys
from pathlib import Path

import pytest
import torch
import zstandard
from tokenizers import Tokenizer

from jobs.contract.errors import Mistake
from jobs.data.indexed import read_tokens
from tests.conftest import wait_for
from tests.data.curation.support import ENGLISH, GERMAN, scrambled_prose
from tests.data.support import EOD, jsonl, save, small_tokenizer

pytestmark = pytest.mark.slow

# It writes down what the trainer is given, and waits before step 9 while the file `pause` is there.
WITNESS = """
import json, os, runpy, sys, time
from jobs.train.engines.torch.learner import Learner

folder, learn = os.path.dirname(__file__), Learner.learn

def learning(self, step, batch, tokens):
    rows = [[ids.tolist(), labels.tolist()] for each in batch for ids, labels in zip(*each[:2])]
    with open(f"{folder}/given", "a") as file:
        print(json.dumps([os.getcwd().split("/")[-4], step, rows]), file=file)
    while step == 9 and os.path.exists(f"{folder}/pause"):
        time.sleep(0.1)
    return learn(self, step, batch, tokens)

Learner.learn = learning
sys.argv = sys.argv[2:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""
TOKENIZER = Tokenizer.from_str(small_tokenizer())


def witnessed(study, python):
    """The setting that has training write down its batches."""
    (study.folder / "witness.py").write_text(WITNESS)
    script = f'#!/bin/sh\nPYTHONPATH={study.folder}:$PYTHONPATH exec {python} -m witness "$@"\n'
    save(study.folder / "witness", script.encode()).chmod(0o755)
    return f"train.python={study.folder}/witness"


def given(study):
    """The ids and the labels of each row, by run and step."""
    lines = (study.folder / "given").read_text().splitlines() if (study.folder / "given").exists() else []
    return {(name, step): rows for name, step, rows in map(json.loads, lines)}


def tokenizer_of(study):
    return (
        f"data.tokenizer={save(study.folder / 'tokenizer.json', small_tokenizer().encode())}",
        "data.vocab_size=0",
    )


def test_inspect_gives_what_the_trainer_was_given_and_the_model_says_what_made_it(
    study, command, preloaded_python
):
    texts = {name: [f"{name} {n} " + "node " * (n % 9) for n in range(1, 200)] for name in ("web", "code")}
    web = ["", "a", *texts["web"], texts["web"][0]]
    files = {
        "web": save(study.folder / "texts/web.jsonl.zst", zstandard.compress(b"\n" + jsonl(web))),
        "code": save(
            study.folder / "texts/code.csv",
            "\n".join(["text,n", *(f"{t},1" for t in texts["code"])]).encode(),
        ),
    }
    records = {"web": web, "code": texts["code"]}
    corpora = {name: {"source": str(path), "weight": 1} for name, path in files.items()}
    witness, data = (
        witnessed(study, preloaded_python),
        {"corpora": corpora, "curate": {"filters": "length:2-"}},
    )
    phases = "train.phases=[{from_step: 5, weights: {web: 1, code: 3}}]"
    keys = (
        f"data={json.dumps(data)}",
        *tokenizer_of(study),
        witness,
        "train.max_steps=10",
        phases,
        "train.skips={3: 2}",
    )

    def check(name, step, trainer=None, flags=()):
        sequences = command("inspect", f"{name}@{step}", *flags, "--json")["sequences"]
        assert [[s["tokens"][:-1], s["tokens"][1:]] for s in sequences] == given(study)[trainer or name, step]
        for sequence in sequences:
            assert sequence["text"] == TOKENIZER.decode(sequence["tokens"], skip_special_tokens=False)
            pieces = sequence["text"].removesuffix(EOD).split(EOD)
            for piece, document in zip(pieces, sequence["documents"], strict=True):
                assert document["file"] == str(files[document["corpus"]])
                assert piece in records[document["corpus"]][document["record"] - 1]

    (study.folder / "pause").touch()
    with study.running(*keys, "train.checkpoint_every=4", "train.keep_checkpoints=9") as ended:
        try:
            wait_for(lambda: ("gpt", 9) in given(study) or ended)
            check("gpt", 7)
        finally:
            (study.folder / "pause").unlink()
    assert ended[0].status == "done"
    check("gpt", 3)
    assert len(command("inspect", "gpt@3", "--skipped", "--json")["sequences"]) == 16
    fork = study.run(
        "name=fork", "data={}", "train={resume_from: gpt@4, skip_batches: 1, max_steps: 7}", witness
    )
    check("fork", 7)
    check("fork", 2, trainer="gpt")
    assert "has the steps 1 to 7" in command("inspect", "fork@8", code=1)

    folder = Path(fork.stages["convert"].outputs["model_dir"])
    written, card = ((folder / name).read_text() for name in ("provenance.json", "README.md"))
    known = json.loads(written)
    assert [[(f["file"], f["sha256"]) for f in each["files"]] for each in known["corpora"]] == [
        [(path.name, hashlib.sha256(path.read_bytes()).hexdigest())] for path in files.values()
    ]
    assert {reason: n for reason, n in known["corpora"][0]["removed"].items() if n} == {
        "exact": 1,
        "filtered": 1,
    }
    [parent], [environment] = known["parents"], known["environments"]
    assert (parent["relation"], parent["name"], parent["step"]) == ("forked from", "gpt", 4)
    assert (known["skipped_batches"], parent["provenance"]["skipped_batches"]) == ({"5": 1}, {"3": 2})
    assert known["mixture"][-1] == {"from_step": 5, "weights": {"web": 1, "code": 3}}
    assert (
        known["files"]["model.safetensors"]
        == hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    )
    assert (environment["packages"]["torch"], known["node_hours"] > 0) == (torch.__version__, True)
    assert "| parents | forked from gpt@4 |" in card
    assert not any(path in written + card for path in (str(study.folder.parent), sys.prefix))

    for index in study.workdir.glob("data/tokens/*/*/*.origins"):
        index.unlink()
    shown = command("inspect", "gpt@1")
    assert "no index" in shown
    assert TOKENIZER.decode(given(study)["gpt", 1][0][0], skip_special_tokens=False) in shown


def test_curated_chats_are_inspected_with_what_is_learnt(study, command, preloaded_python):
    chats = [{"prompt": f"ask {n}", "completion": f"say {n}"} for n in range(60)]
    # The template refuses the first, so only the scan counts it as a document.
    records = [{"prompt": "no answer"}, chats[0], *chats]
    source = save(study.folder / "chats.jsonl", "\n".join(map(json.dumps, records)).encode())
    data = f"data={{source: {source}, format: chat, curate: true, max_bad_records: 1}}"
    train = witnessed(study, preloaded_python), "train.max_steps=2", "train.model.context=128"
    state = study.run(data, *tokenizer_of(study), *train, "stages=download,tokenize,train")
    assert (
        state.stages["curate"].outputs["removed"]["exact"],
        state.stages["tokenize"].outputs["documents"],
    ) == (1, 60)
    sequences = command("inspect", "gpt@2", "--json")["sequences"]
    for sequence, (_, labels) in zip(sequences, given(study)["gpt", 2], strict=True):
        learnt = [sequence["text"][start:stop] for start, stop in sequence["learnt"]]
        assert learnt == [
            records[each["record"] - 1]["completion"] + "<|im_end|>\n" for each in sequence["documents"]
        ]
        stored = Tokenizer.from_file(str(next(study.workdir.glob("data/tokenizers/*/files/tokenizer.json"))))
        assert "".join(learnt) == stored.decode(
            [each for each in labels if each >= 0], skip_special_tokens=False
        )
    assert "<|im_start|>assistant\n\u27e6say " in command("inspect", "gpt@2")
    with pytest.raises(Mistake, match=r"data\.curate\.redact is for text"):
        study.run("name=other", data, *tokenizer_of(study), "data.curate={redact: email}")


def test_the_best_share_is_tokenized_redacted_and_another_share_reads_no_text_to_choose(study):
    chance, folder = random.Random(0), study.folder
    good, junk = scrambled_prose(chance, ENGLISH, 70), scrambled_prose(chance, GERMAN, 60)
    pages = [
        {"text": f"{text} ann@mail.example.org SPAM", "url": "https://a.example"}
        for text in (*junk, *good[50:])
    ]
    pages += [
        {"text": good[0], "url": "https://spam.example"},
        {"text": "Le port se réveille très tôt.", "url": ""},
    ]
    source = save(folder / "web.jsonl", "\n".join(map(json.dumps, pages)).encode())
    save(folder / "own.py", b"def tidy(text):\n    return text.removesuffix(' SPAM')\n")
    curate = {
        "filters": ["language:en,de"],
        "block_domains": ["spam.example"],
        "quality": {"good": str(save(folder / "good.jsonl", jsonl(good[:50]))), "keep": "25%"},
        "redact": ["email", f"{folder}/own.py:tidy"],
    }
    keys = (
        f"data={json.dumps({'source': str(source), 'curate': curate})}",
        *tokenizer_of(study),
        "stages=download,tokenize",
    )
    state = study.run(*keys)
    outputs, [prefix] = state.stages["curate"].outputs, state.stages["tokenize"].outputs["prefixes"]
    assert {reason: n for reason, n in outputs["removed"].items() if n} == {
        "filtered": 1,
        "language": 1,
        "quality": 60,
    }
    assert outputs["redacted"] == {"own.py:tidy": 20, "email": 20}
    stored = TOKENIZER.decode(read_tokens(prefix).tolist(), skip_special_tokens=False)
    assert stored == "".join(f"{text} email@example.com{EOD}" for text in good[50:])
    assert Path(f"{prefix}.origins").stat().st_size == 8 * 20
    report = Path(state.report).read_text()
    assert all(each in report for each in ("held-out accuracy", "Quality scores", "each side of the cut"))
    assert not any(b"ann@" in path.read_bytes() for path in study.workdir.rglob("*") if path.is_file())

    before = len(study.starts("jobs"))
    assert (
        study.run(*keys, "name=half", "data.curate.quality.keep=0.5").stages["curate"].outputs["kept"] == 40
    )
    assert [each.split()[0] for each in study.starts("jobs")[before:]] == [
        "jobs.data.curation.quality.cut",
        "jobs.data.tokenize",
    ]
    study.run(*keys, "name=own", "data.tokenizer=train", "data.vocab_size=900", "data.curate={redact: email}")
    [trained] = (
        each
        for each in study.workdir.glob("data/tokenizers/*/files/tokenizer.json")
        if "email" in each.read_text()
    )
    assert "Ġann" not in trained.read_text()
    with pytest.raises(Mistake, match=r"(?s)remove 82 of 82 documents.*max_removed"):
        study.run(*keys, "name=none", "data.curate.filters=language:zh")
