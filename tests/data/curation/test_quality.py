import json
import os
import random
from unittest.mock import patch

import numpy as np
import pytest

from jobs.contract import quality as contract
from jobs.contract.curation import Confirmed, shard_file
from jobs.contract.data import ReadingSettings
from jobs.contract.errors import Mistake
from jobs.contract.shards import Input
from jobs.data.curation.applying import kept_documents, write_drops
from jobs.data.curation.filters.language import model_file
from jobs.data.curation.quality.cut import cut_scores
from jobs.data.curation.quality.fetch import fetch_classifier
from jobs.data.curation.quality.score import score_shard
from jobs.data.curation.quality.scorers import scorer_of
from jobs.data.curation.quality.train import train_classifier
from tests.data.curation.support import ENGLISH, GERMAN, Curated, scrambled_prose
from tests.data.support import jsonl, save


def corpus_of(folder, *shards):
    found = Curated(folder, *shards)
    confirmed = [Confirmed(**each) for each in found.confirmed]
    inputs = [[Input(path=str(path), label=path.name)] for path in found.files]
    own = {n: contract.CuratedShard(inputs=inputs[n], drops=each.drops) for n, each in enumerate(confirmed)}
    return confirmed, {"shards": own, "reading": ReadingSettings()}


def trained(folder, corpus, name, content):
    good = [Input(path=str(save(folder / name, content)), label=name)]
    return train_classifier(contract.TrainClassifierRequest(**corpus, good=good, path=str(folder / "model")))


def cut(folder, confirmed, keep, score_range=(-9, 9)):
    paths = {"scores": str(folder), "folder": str(folder / "cut")}
    return cut_scores(contract.CutRequest(confirmed=confirmed, keep=keep, score_range=score_range, **paths))


def test_the_documents_like_the_examples_are_kept_whichever_shard_they_are_in(tmp_path):
    chance = random.Random(0)
    good, junk = (scrambled_prose(chance, text, 150) for text in (ENGLISH, GERMAN))
    confirmed, corpus = corpus_of(tmp_path, junk[:100], [junk[0], *good[100:], *junk[100:]])
    chats = "\n".join(json.dumps({"messages": [{"content": text}]}) for text in good[:100])
    classifier = trained(tmp_path, corpus, "good.jsonl", chats.encode())
    assert (classifier.good, classifier.sampled) == (100, 200)
    assert classifier.accuracy > 0.7
    for element in range(2):
        with patch.dict(os.environ, PF_ELEMENT=str(element)):
            score_shard(contract.ScoreRequest(**corpus, classifier=classifier, folder=str(tmp_path)))
    result = cut(tmp_path, confirmed, 0.25)
    assert [np.flatnonzero(kept_documents(each.drops)).tolist() for each in result.shards] == [
        [],
        [*range(1, 51)],
    ]
    assert [each.low_quality for each in result.shards] == [100, 50]
    assert min(each.score for each in result.kept_examples) == result.threshold
    assert {each.text.split()[0] for each in result.removed_examples} <= set(GERMAN.split())


def test_examples_give_one_classifier_however_they_are_saved_and_too_few_are_refused(tmp_path):
    chance = random.Random(0)
    good, (_, corpus) = (
        scrambled_prose(chance, ENGLISH, 30),
        corpus_of(tmp_path, scrambled_prose(chance, GERMAN, 30)),
    )
    table = "id,Text\r\n" + "".join(f'{n},"{text}"\r\n' for n, text in enumerate(good))
    files = {
        "a.jsonl": jsonl(good[::-1]),
        "a.json": json.dumps(good).encode("utf-16"),
        "a.csv": table.encode("utf-8-sig"),
    }
    models = {
        trained(tmp_path, corpus, *each) and (tmp_path / "model").read_bytes() for each in files.items()
    }
    assert len(models) == 1
    with pytest.raises(Mistake, match="holds 3 different examples"):
        trained(tmp_path, corpus, "a.jsonl", jsonl(good[:3] * 9))


@pytest.mark.parametrize("seed", range(12))
def test_exactly_the_top_share_is_kept_and_ties_are_spread_over_the_shards(tmp_path, seed):
    chance = np.random.default_rng(seed)
    shards = [chance.normal(size=size).round(seed % 4).astype("<f4") + 0 for size in (300, 0, 300)]
    confirmed, keep = [], chance.choice([0.001, 0.1, 0.5, 0.9, 1])
    for number, scores in enumerate(shards):
        scores.tofile(shard_file(str(tmp_path), number, "scores"))
        save(tmp_path / f"{number:05d}.samples", b"[]")
        confirmed.append(
            Confirmed(drops=write_drops(str(tmp_path / str(number)), np.ones(len(scores), bool), "", []))
        )
    result = cut(tmp_path, confirmed, keep)
    kept = [scores[kept_documents(each.drops)] for scores, each in zip(shards, result.shards, strict=True)]
    assert sorted(np.concatenate(kept)) == sorted(np.concatenate(shards))[-max(1, round(600 * keep)) :]
    tied, stay = ([(each == result.threshold).sum() for each in side] for side in (shards, kept))
    assert abs(stay[0] - tied[0] * sum(stay) / sum(tied)) <= 1
    assert sum(row[1] + row[2] for row in result.histogram) == 600


def test_a_fasttext_file_scores_by_its_label_which_is_never_guessed(tmp_path):
    classifier = contract.Classifier(kind="fasttext", path=model_file())
    german, english = scorer_of(classifier, "__label__de")([GERMAN.encode(), f"Hi\n{ENGLISH}".encode()])
    assert german > 0 > english
    with pytest.raises(Mistake, match="label for good text: af, als"):
        scorer_of(classifier, "")
    with pytest.raises(Mistake, match="is no fastText classifier"):
        scorer_of(contract.Classifier(kind="fasttext", path=str(save(tmp_path / "x.bin", b"text" * 99))), "")


@pytest.mark.slow
def test_a_hub_classifier_scores_as_its_own_pipeline_does_and_a_bare_encoder_is_refused(tmp_path):
    import transformers

    request = contract.FetchClassifierRequest(
        hub_id="cross-encoder/ms-marco-MiniLM-L6-v2", folder=str(tmp_path / "m")
    )
    classifier, texts = fetch_classifier(request), [ENGLISH * 9, "Short.", GERMAN]
    theirs = transformers.pipeline(
        "text-classification", classifier.path, function_to_apply="none", truncation=True
    )
    ours = scorer_of(classifier, "")([each.encode() for each in texts])
    assert ours == pytest.approx([each["score"] for each in theirs(texts)], abs=1e-3)
    theirs.model.bert.save_pretrained(classifier.path)
    with pytest.raises(Mistake, match="is no trained classifier"):
        scorer_of(classifier, "")
