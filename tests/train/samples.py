"""Small data and jobs for the tests of training."""

import numpy as np

from jobs.contract.data import Corpus
from jobs.contract.events import parse_event
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from jobs.data.indexed import write_indexed
from tasks.train.plan import make_plan

VOCABULARY = 200
SMALL = {"layers": 2, "hidden": 32, "heads": 4, "ffn": 64, "context": 16}


def make_corpus(folder, sizes=(6000, 3000)):
    """Shards in which each token is a little above the last, which a model learns in a few steps."""
    folder.mkdir(parents=True, exist_ok=True)
    prefixes = [str(folder / f"shard-{number}") for number in range(len(sizes))]
    for number, (prefix, size) in enumerate(zip(prefixes, sizes, strict=True)):
        with write_indexed(prefix, VOCABULARY) as writer:
            tokens = np.random.default_rng(number).integers(1, 4, size).cumsum() % VOCABULARY
            writer.add(tokens, np.array([size]))
    return Corpus(
        fingerprint="sample",
        prefixes=prefixes,
        shard_tokens=list(sizes),
        documents=len(sizes),
        tokens=sum(sizes),
        tokenizer_dir="",
        vocab_size=VOCABULARY,
        eod_id=0,
    )


def make_documents(folder):
    """One token in five ends a document."""
    corpus, chance = make_corpus(folder, sizes=(2000,)), np.random.default_rng(0)
    prefix = str(folder / "documents")
    with write_indexed(prefix, VOCABULARY) as writer:
        writer.add(chance.integers(1, 20, 2000) * (chance.random(2000) > 0.2), np.array([2000]))
    return corpus.model_copy(update={"prefixes": [prefix]})


def small_training(**settings):
    model = settings.pop("model", {})
    usual = {"max_steps": 6, "checkpoint_every": 100, "split": [8, 1, 1], "validation_batches": 1}
    usual |= {"global_batch_size": 8, "micro_batch_size": 4}
    return usual | {"model": model if "config" in model else SMALL | model} | settings


def make_job(folder, corpus, **settings):
    plan = make_plan(TrainSettings(**small_training(**{"nodes": 1} | settings)), gpus_per_node=0)
    return TrainJob(folder=str(folder), settings=plan.settings, recipe=plan.recipe, corpus=corpus)


def events_in(text, kind):
    return [event for line in text.splitlines() if (event := parse_event(line)) and event["kind"] == kind]


def stored_tensors(folder):
    """A checkpoint's weights and moments, read by one process that knows nothing of the model."""
    import warnings

    import torch
    import torch.distributed.checkpoint as dcp

    from jobs.train.checkpoints.reader import CheckpointReader, read_index

    reader = CheckpointReader(str(folder), index := read_index(str(folder)))
    stored = index.state_dict_metadata
    tensors = {name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in stored.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def largest_difference(one, other):
    ours, theirs = stored_tensors(one), stored_tensors(other)
    assert ours.keys() == theirs.keys()
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours)
