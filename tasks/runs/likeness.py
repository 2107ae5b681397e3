"""Whether runs' losses can be compared: the same text, cut into the same tokens and sequences."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from blocks.cluster import Files
from blocks.job import SETTINGS_FILE
from jobs.contract.mixture import shares_after
from jobs.contract.paths import load_settings
from jobs.contract.train import TrainJob
from tasks.lineage.training_state import IDENTITY_FILE, Identity
from tasks.runtime.ledger import Ledger

_OF_THE_TOKENIZER = ("data.tokenizer", "data.eod_token", "data.start_token")


def last_training(files: Files, run_dir: str) -> tuple[TrainJob, Identity] | None:
    if not (attempt := Ledger(files, f"{run_dir}/train/ledger").latest()):
        return None
    paths = [f"{attempt.job.folder}/{name}" for name in (SETTINGS_FILE, IDENTITY_FILE)]
    found = files.read_many(paths)
    with suppress(KeyError, ValidationError):
        if identity := Identity.if_whole(found[paths[1]], paths[1]):
            return load_settings(TrainJob, found[paths[0]], paths[0]), identity
    return None


def unlike(one: tuple[TrainJob, Identity], other: tuple[TrainJob, Identity]) -> list[str]:
    """What makes the two runs' validation losses measure different things."""
    ours, theirs = _basis(one[0]), _basis(other[0])
    differing = [name for name in ours if ours[name] != theirs[name]]
    # Tokens can't show whether the text is the same once the tokenizer differs, so its sources must.
    if "tokenizer" in differing and _sources(one[1]) == _sources(other[1]):
        differing = [name for name in differing if name != "data"]
    # Other data or another context takes other sequences, which needs no word of its own.
    return [name for name in differing if name != "validation set"] or differing


def _basis(job: TrainJob) -> dict[str, Any]:
    corpus, recipe = job.corpus, job.recipe
    shares = (
        shares_after(job.phases, job.fork.step if job.fork else 0) if job.phases else job.settings.weights
    )
    held_out = max(sum(own.sequences(recipe.model.context)) for own in corpus.by_name().values() or [corpus])
    taken = min(recipe.validation_sequences, round(held_out * recipe.split[1]))
    return {
        "tokenizer": corpus.tokenizer_digest or corpus.tokenizer_dir,
        "data": corpus.digests if corpus.digests and all(corpus.digests) else corpus.fingerprint,
        "mixture": shares,
        "context": recipe.model.context,
        "validation set": (
            [round(share, 9) for share in recipe.split],
            taken,
            None if recipe.validation_batch_tokens else job.settings.seed,
        ),
    }


def _sources(identity: Identity) -> dict[str, str]:
    return {key: value for key, value in identity.data.items() if key not in _OF_THE_TOKENIZER}
