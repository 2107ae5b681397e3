"""The quality classifier beside fastText, and what it does for a model.

    python -m benchmarks.quality --peer PYTHON --good FOLDER --other FOLDER [--only classifier junk]

The folders hold HTML pages of two kinds, and the peer has fastText. All runs are on one core.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import curation_jobs
from benchmarks.curation import Processes
from benchmarks.curation_inputs import pages
from jobs.contract import quality as contract
from jobs.contract.curate_settings import CurateSettings
from jobs.contract.curation import Confirmed
from jobs.contract.data import ReadingSettings
from jobs.contract.shards import Input
from jobs.data.curation.applying import kept_documents

_PEER = """
import json, random, sys, fasttext
good, other, test = ([" ".join(json.loads(n)["text"].split()) for n in open(path)] for path in sys.argv[2:])
lines = [f"__label__{name} {text}\\n" for name, texts in (("hq", good), ("cc", other)) for text in texts]
random.Random(0).shuffle(lines)
open(path := sys.argv[2] + ".txt", "w").writelines(lines)
model = fasttext.train_supervised(path, thread=1, verbose=0, **json.loads(sys.argv[1]))
print(json.dumps([model.predict(text)[0][0] == "__label__hq" for text in test]))
"""
_PEER_SETTINGS = {
    "DCLM's settings": {"wordNgrams": 2},
    "tuned": {"wordNgrams": 2, "lr": 1.0, "epoch": 25, "dim": 16},
}
_CHARACTERS, _MOST = 600, 20_000
"""Short pieces, or both would be right about all."""
_JUNK_SHARE, _STEPS, _SEEDS = 0.5, 300, (1, 2)


def _pieces(folder: Path) -> list[list[str]]:
    """Page by page, so that none is both learnt and tested."""
    found = [
        [page[at : at + _CHARACTERS] for at in range(0, len(page) - 200, _CHARACTERS)]
        for page in pages(folder)
    ]
    return random.Random(0).sample(found, len(found))


def _split(by_page: list[list[str]], share: float) -> tuple[list[str], list[str]]:
    border = round(share * len(by_page))
    first, second = (
        [piece for page in some for piece in page] for some in (by_page[:border], by_page[border:])
    )
    return first, second


def _write(path: Path, texts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


class Ours:
    """Trains on `good` against `other`, and scores `scored`, as the stage's jobs do."""

    def __init__(self, folder: Path, good: Path, other: Path, scored: Path) -> None:
        self._folder, self._jobs, settings = folder, Processes(folder, 1), CurateSettings(dedup="none")
        files, common = [other, scored], {"reading": ReadingSettings()}
        scanned = curation_jobs.scan(self._jobs, files, folder, settings)
        confirmed = [
            Confirmed(**each) for each in curation_jobs.join(self._jobs, files, folder, settings, scanned)
        ]
        inputs = [[Input(path=str(each), label=each.name)] for each in (*files, good)]
        shards = [
            {0: contract.CuratedShard(inputs=own, drops=c.drops)}
            for own, c in zip(inputs, confirmed, strict=False)
        ]
        train = contract.TrainClassifierRequest(
            shards=shards[0], good=inputs[2], path=f"{folder}/model", **common
        )
        [classifier] = self._jobs("quality.train", train, 1)
        self._jobs(
            "quality.score",
            contract.ScoreRequest(shards=shards[1], classifier=classifier, folder=str(folder), **common),
            1,
        )
        self.scores, self._confirmed = np.fromfile(folder / "00000.scores", "<f4"), confirmed[1]
        self.seconds = sum(self._jobs.seconds[f"quality.{name}"] for name in ("train", "score"))
        self.memory = max(self._jobs.memory.values())

    def kept(self, share: float) -> np.ndarray:
        paths = {"scores": str(self._folder), "folder": f"{self._folder}/cut"}
        request = contract.CutRequest(confirmed=[self._confirmed], score_range=(-9, 9), keep=share, **paths)
        return kept_documents(contract.Cut(**self._jobs("quality.cut", request, 1)[0]).shards[0].drops)


def classifier(folder: Path, options: argparse.Namespace) -> None:
    (good, good_test), (other, other_test) = (
        _split(_pieces(each), 0.8) for each in (options.good, options.other)
    )
    # fastText doesn't weigh its labels, so both get as many of each.
    count, tested = min(len(good), len(other), _MOST), min(len(good_test), len(other_test))
    texts = {"good": good[:count], "other": other[:count], "test": good_test[:tested] + other_test[:tested]}
    files, truth = (
        [_write(folder / f"{name}.jsonl", own) for name, own in texts.items()],
        np.arange(2 * tested) < tested,
    )
    ours = Ours(folder, *files)
    print(f"{count:,} examples of each kind, and {2 * tested:,} to test.")
    print(
        f"Ours: {np.mean((ours.scores > 0) == truth):.1%} in {ours.seconds:.1f} s and {ours.memory:.0f} MB."
    )
    for name, settings in _PEER_SETTINGS.items():
        began = time.perf_counter()
        answers = json.loads(
            subprocess.check_output([options.peer, "-c", _PEER, json.dumps(settings), *files])
        )
        print(f"fastText, {name}: {np.mean(answers == truth):.1%} in {time.perf_counter() - began:.1f} s.")


def _junk(chance: random.Random, text: str) -> str:
    """The text's own words, shuffled or as a few that repeat."""
    words = text.split()
    return " ".join(chance.choices(words[: chance.choice([8, len(words)])], k=len(words)))


def junk(folder: Path, options: argparse.Namespace) -> None:
    chance, by_page = random.Random(0), _pieces(options.good)
    tenth = len(by_page) // 10
    held_out, examples = _split(by_page[: 3 * tenth], 1 / 3)
    _, rest = _split(by_page[3 * tenth :], 0)
    is_junk = np.array([chance.random() < _JUNK_SHARE for _ in rest])
    corpus = [_junk(chance, text) if bad else text for text, bad in zip(rest, is_junk, strict=True)]
    path = _write(folder / "corpus.jsonl", corpus)
    kept = Ours(folder, _write(folder / "good.jsonl", examples), path, path).kept(1 - _JUNK_SHARE)
    print(
        f"Junk is {is_junk.mean():.0%} of {len(corpus):,} texts, and {is_junk[kept].mean():.0%} of the kept."
    )
    arms = {"all": corpus, "kept": [text for text, stays in zip(corpus, kept, strict=True) if stays]}
    for name, losses in _held_out_losses(folder, arms, held_out).items():
        print(f"Trained on {name}: held-out losses of {', '.join(f'{each:.3f}' for each in losses)}.")


def _held_out_losses(folder: Path, arms: dict[str, list[str]], held_out: list[str]) -> dict[str, list[float]]:
    """The arms have one tokenizer, as many tokens and steps, and the same clean text as their last tenth."""
    import torch.distributed as dist
    from tokenizers import ByteLevelBPETokenizer

    from benchmarks.token_efficiency import VOCABULARY, default_recipe, trained
    from jobs.contract.data import Corpus
    from jobs.data.indexed import write_indexed

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(arms["all"], VOCABULARY, special_tokens=["<end>"], show_progress=False)
    tokens = {
        name: np.concatenate([[*each.ids, 0] for each in tokenizer.encode_batch(texts)])
        for name, texts in (arms | {"held out": held_out}).items()
    }
    tenth, losses = min(len(tokens["held out"]), len(tokens["kept"]) // 9), {}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for name in arms:
        with write_indexed(prefix := str(folder / name), VOCABULARY) as writer:
            writer.add(
                np.append(tokens[name][: 9 * tenth], tokens["held out"][:tenth]), np.array([10 * tenth])
            )
        sizes = {"shard_tokens": [10 * tenth], "documents": 1, "tokens": 10 * tenth, "vocab_size": VOCABULARY}
        corpus = Corpus(fingerprint="", prefixes=[prefix], tokenizer_dir="", eod_id=0, **sizes)
        losses[name] = [trained(corpus, default_recipe("small"), _STEPS, seed)["loss"] for seed in _SEEDS]
    return losses


def main() -> None:
    parts = {"classifier": classifier, "junk": junk}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=sys.executable)
    parser.add_argument("--good", type=Path, required=True)
    parser.add_argument("--other", type=Path, required=True)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    options = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
