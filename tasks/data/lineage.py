"""The data that a run's weights have seen: its own once it has begun training, or else its parent's."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

from blocks.job import JobSpec
from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.shards import DigestRequest, Input, StoredTokenizer, TokenDigest
from jobs.contract.tokenizer_files import tokenizer_digest
from tasks.data.arrays import array_work
from tasks.data.tokenizer import TokenizerSource
from tasks.lineage.training_state import (
    bound_identity,
    fork_source,
    run_folder_of,
    stored_identity,
    trained_on,
)
from tasks.runtime.context import Context
from tasks.runtime.run import Run


@dataclass(frozen=True)
class Lineage:
    corpus: Corpus
    settings: dict[str, str]
    """As `data_identity` gave them."""
    is_own: bool
    tokenizer: StoredTokenizer | None
    """The corpus's, if it is still whole."""
    tokenizer_digest: str


def lineage(run: Run) -> Lineage | None:
    return run.once("lineage", lambda: _trace(run))


def _trace(run: Run) -> Lineage | None:
    own = None if run.settings.train.rehearse else bound_identity(run)
    if not own and not run.settings.train.resume_from:
        return None
    folder = run.dir if own else run_folder_of(fork_source(run)[0])
    if (corpus := trained_on(run, folder)) is None:
        return None
    identity = own or stored_identity(run, folder)
    whole, digest = _tokenizer_of(run, corpus)
    return Lineage(corpus, identity.data if identity else {}, bool(own), whole, digest)


def _tokenizer_of(run: Run, corpus: Corpus) -> tuple[StoredTokenizer | None, str]:
    if not (folder := corpus.tokenizer_dir):
        return None, ""
    path, definition = f"{posixpath.dirname(folder)}/records/0.json", f"{folder}/tokenizer.json"
    if (record := StoredTokenizer.if_whole(run.files.read(path), path)) is None:
        content = run.files.read(definition)
        digest = tokenizer_digest(content, corpus.eod_id) if content else ""
        return None, corpus.tokenizer_digest or digest
    digest = corpus.tokenizer_digest or record.digest
    return record if record.digest == digest and not run.lacking(record.sizes()) else None, digest


def inherited_tokenizer(run: Run, asked: TokenizerSource) -> StoredTokenizer | None:
    """The weights' own, unless the settings name another. Training one again could give other ids."""
    data, trained = run.settings.data, lineage(run)
    if trained is None or trained.tokenizer is None:
        return None
    tokens = {
        "data.eod_token": data.eod_token,
        "data.start_token": data.start_token,
        "data.special_tokens": " ".join(data.special_tokens),
    }
    for key, token in tokens.items():
        if token != trained.settings.get(key, "") and (trained.is_own or token):
            return None
    same = asked.identity == trained.settings.get("data.tokenizer")
    if trained.is_own:
        return trained.tokenizer if same else None
    if data.vocab_size and not same and data.vocab_size != trained.tokenizer.vocab_size:
        raise _another_tokenizer(trained, f"data.vocab_size asks for one of {data.vocab_size:,}")
    return trained.tokenizer if data.tokenizer in ("auto", "train") else None


def check_tokenizer_fits(run: Run, digest: str) -> None:
    """Refuse a fork whose data has other ids than its weights have learnt."""
    trained = lineage(run)
    if not (digest and trained and trained.corpus.tokenizer_dir) or trained.is_own:
        return
    if digest != trained.tokenizer_digest:
        gone = "is gone or damaged, and data.tokenizer doesn't give it again"
        raise _another_tokenizer(
            trained, "data.tokenizer gives another" if trained.tokenizer else f"that {gone}"
        )


def _another_tokenizer(parent: Lineage, problem: str) -> Mistake:
    fix = "Leave out data.tokenizer, data.vocab_size, data.special_tokens and the start and end tokens."
    return Mistake(
        f"train.resume_from: a fork keeps its parent's tokenizer, of {parent.corpus.vocab_size:,} tokens in "
        f"{parent.corpus.tokenizer_dir}, and {problem}.\n"
        + (fix if parent.tokenizer else "Put it back, or set data.tokenizer to a copy of it."),
        Cause.TOKENIZER_CHANGED,
    )


def difference(ctx: Context, trained: Lineage, old: Corpus, corpus: Corpus, names: Sequence[str]) -> str:
    """How the corpus differs from the `old` that the run trained on, if it does. `names` are its shards'."""
    if trained.tokenizer_digest not in ("", corpus.tokenizer_digest):
        return f"the tokenizer in {corpus.tokenizer_dir} isn't the one that it had"
    for name, before, now in zip(names, old.shard_tokens, corpus.shard_tokens, strict=False):
        if before != now:
            return f"data.source has changed: {name} has {now:,} tokens in place of {before:,}"
    if len(old.prefixes) != len(names):
        return f"data.source has changed: it has {len(names):,} shards in place of {len(old.prefixes):,}"
    return _difference_in_digests(ctx, old, corpus, names)


def _difference_in_digests(ctx: Context, old: Corpus, new: Corpus, names: Sequence[str]) -> str:
    before, now = ([*each.digests] or [""] * len(names) for each in (old, new))
    moved = [n for n in range(len(names)) if old.prefixes[n] != new.prefixes[n]]
    for corpus, digests in ((old, before), (new, now)):
        hashed = _digests(ctx, {n: f"{corpus.prefixes[n]}.bin" for n in moved if not digests[n]})
        digests[:] = [hashed.get(number, digest) for number, digest in enumerate(digests)]
    for name, was, has in zip(names, before, now, strict=True):
        if was and has and was != has:
            return f"data.source has changed: {name} has other tokens than it had"
    if unknown := [names[n] for n in moved if not before[n]]:
        ctx.report.note(f"The earlier tokens of {unknown[0]} are gone, so only their number was compared.")
    return ""


def _digests(ctx: Context, paths: dict[int, str]) -> dict[int, str]:
    """Compute the digests of shards whose records have none. Shards whose files are gone are left out."""
    found = ctx.run.files.stat_many(list(paths.values())) if paths else {}
    files = {n: Input(path=p, label=p, size=found[p].size) for n, p in paths.items() if p in found}
    if not files:
        return {}
    work = array_work(
        JobSpec((), elements=tuple(files)),
        "jobs.data.digest",
        lambda numbers: DigestRequest(shards={number: files[number] for number in numbers}),
        f"{ctx.run.dir}/sources/digests-{fingerprint(files)}",
        TokenDigest,
        lambda _: TokenDigest(digest=""),
    )
    return {number: record.digest for number, record in zip(files, ctx.execute(work), strict=True)}
