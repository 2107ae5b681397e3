"""The stages from a source to tokens. Each works only on the shards that a later one still needs.

A mixture's corpora take their turns within each stage.
"""

import posixpath

from pydantic import BaseModel, Field

from jobs.contract.curation import Scanned
from jobs.contract.data import PILE_MIRROR, Corpus
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.shards import Drops, ShardFiles, StoredTokenizer, TokenizedShard
from tasks.data.arrays import Inputs
from tasks.data.checks import check_data, data_packages
from tasks.data.curation import Curated
from tasks.data.curation_checks import refuse_emptying, require_addresses
from tasks.data.curation_report import report_curation
from tasks.data.lineage import Lineage, check_tokenizer_fits, difference, lineage
from tasks.data.origins import errors_of
from tasks.data.plan import DataPlan, data_plans, tokenizer_work
from tasks.data.sources import PILE, SYNTHETIC, kind_of, shard_names
from tasks.data.summary import refuse_bad_records, summarize
from tasks.data.tokenizer import chat_template, tokenizer_of
from tasks.lineage.base_model import base_model, keep_base_model
from tasks.lineage.past import past_of
from tasks.lineage.training_state import identity_changed
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.runtime.stage import context_of, stage
from tasks.runtime.submission import NAME_PREFIX
from tasks.runtime.work import Work

_GPT2_VOCABULARY = 50257
_DECLARED = {"check": check_data, "packages": data_packages}


class Shards(BaseModel):
    """A source on the cluster, as `download`, `extract` and `curate` leave it."""

    source: str = SYNTHETIC
    """Its fingerprint."""
    files: dict[str, Inputs] = Field({}, exclude=True, repr=False)
    """By corpus and number, those of each shard that is yet to be tokenized."""
    drops: dict[str, dict[int, Drops]] | None = Field(None, exclude=True, repr=False)
    """Likewise, once it is curated."""


def _shards(plans: list[DataPlan], files: dict[str, Inputs]) -> Shards:
    sources = [plan.source for plan in plans]
    return Shards(source=fingerprint(sources) if sources[1:] else sources[0], files=files)


def _begin(ctx: Context) -> list[DataPlan]:
    plans, trained = data_plans(ctx.run), lineage(ctx.run)
    # A run that has begun training holds on to its last listing until the new one's tokens prove the same.
    for plan in plans if ctx.run.selected(ctx.stage) and not (trained and trained.is_own) else ():
        if not plan.origins.listing.record.has_unseen_files:
            plan.origins.keep(ctx.run)
    return plans


def _execute(ctx: Context, work: Work[ShardFiles], has_part: bool) -> Inputs:
    """`has_part`: the stage has a part in this source, even if later work has made it needless."""
    if has_part:
        ctx.report.ledger(work.ledger_folder)
        ctx.outputs(folder=work.folder)
    records = ctx.execute(work) if work.job.elements else []
    return {number: record.files for number, record in zip(work.job.elements, records, strict=True)}


@stage(**_DECLARED, outputs=("folder",))
def download(ctx: Context) -> Shards:
    """Bring the source's files to the cluster, unless they are there."""
    if kind_of(ctx.settings.data) == SYNTHETIC:
        return Shards()
    for plan in (plans := _begin(ctx)):
        if kind_of(plan.data) == PILE and plan.data.mirror == PILE_MIRROR:
            ctx.report.note(
                "The default mirror holds the uncopyrighted edition of the Pile, with fewer subsets."
            )
        if error := plan.origins.listing.error:
            ctx.report.note(
                f"Going by the source as it was last seen. {str(error).removeprefix('data.source: ')}"
            )
        with errors_of(plan.name):
            _execute(ctx, plan.download_work(plan.unread), any(map(plan.fetched, range(len(plan.shards)))))
    return _shards(plans, {plan.name: plan.archives(plan.untokenized) for plan in plans})


@stage(**_DECLARED, outputs=("folder",))
def extract(ctx: Context, archives: Shards) -> Shards:
    """Unpack the archives. Where this stage is left out, the next one reads them as they are."""
    if kind_of(ctx.settings.data) == SYNTHETIC:
        return Shards()
    plans = _begin(ctx)
    if not ctx.run.selected("extract"):
        return _shards(plans, _with_extracted(plans, archives))
    files = {}
    for plan in plans:
        has_part = bool(plan.extract_work(plan.archives(range(len(plan.shards)))).job.elements)
        with errors_of(plan.name):
            texts = _execute(ctx, plan.extract_work(archives.files[plan.name]), has_part)
        if plan.data.remove_archives:
            _remove_archives(ctx, plan, texts)
        files[plan.name] = archives.files[plan.name] | texts
    return _shards(plans, files)


def _with_extracted(plans: list[DataPlan], shards: Shards) -> dict[str, Inputs]:
    return {plan.name: shards.files.get(plan.name, {}) | plan.extracted for plan in plans}


def _remove_archives(ctx: Context, plan: DataPlan, texts: Inputs) -> None:
    archives = {each.path for number in texts for each in plan.fetched(number)}
    archives -= {file.path for files in texts.values() for file in files}
    data_dir = ctx.run.data_dir
    for job in ctx.run.scheduler.live_jobs(NAME_PREFIX) if archives else ():
        tokenizes = job.folder.startswith(f"{data_dir}/tokens/") and f"/{plan.source}" in job.folder
        if tokenizes or job.folder.startswith(
            tuple(f"{data_dir}/{n}/" for n in ("tokenizers", "signatures", "drops", "classifiers", "scores"))
        ):
            ctx.report.note(f"The archives in {plan.downloads_folder} are kept: job {job.id} may read them.")
            return
    ctx.run.files.remove_many(sorted(archives))


@stage(**_DECLARED, outputs=("documents", "kept"))
def curate(ctx: Context, texts: Shards) -> Shards:
    """List the documents that are duplicates, fail a filter, overlap a benchmark or score low.

    Args:
        texts: What `extract` or `download` gave.
    """
    return _curate(ctx, texts) if ctx.run.selected("curate") else texts


def _curate(ctx: Context, texts: Shards) -> Shards:
    plans = _begin(ctx)
    files = _with_extracted(plans, texts)
    curated = _curate_corpora(ctx, plans, files)
    report_curation(ctx, curated)
    drops = {name: own.drops() for name, own in curated.items()}
    return Shards(source=texts.source, files=files, drops=drops)


def _curate_corpora(ctx: Context, plans: list[DataPlan], texts: dict[str, Inputs]) -> dict[str, Curated]:
    done: dict[str, Curated] = {}
    for plan in plans:
        if not (curation := plan.curation):
            continue
        if plan.origins.criteria and (error := plan.origins.criteria.error):
            ctx.report.note(f"Going by the filters and benchmarks as they were last seen. {error}")
        # A shard that counted as finished may have to be done again, so all are given their files.
        files, names = plan.archives(range(len(plan.shards))) | texts[plan.name], shard_names(plan.shards)
        with errors_of(plan.name):
            scanned = curation.scan(ctx, files)
            refuse_bad_records(
                plan.data, {name: each.irregular for name, each in zip(names, scanned, strict=True)}
            )
            _check_scan(ctx.run, plan, scanned)
        earlier = [shard for each in curation.compared[:-1] for shard in done[each.corpus].scanned]
        confirmed, kinds = curation.confirm(ctx, files, scanned, earlier), curation.settings.redacted_kinds
        ranked = curation.quality.rank(ctx, files, confirmed, kinds) if curation.quality else None
        done[plan.name] = Curated(names, scanned, ranked.cut.shards if ranked else confirmed, ranked)
    return done


def _check_scan(run: Run, plan: DataPlan, scanned: list[Scanned]) -> None:
    """Data that has been trained on stays as it is, however little of it the filters left."""
    assert plan.curation
    if run.dry:
        return
    require_addresses(plan.data, dict(zip(shard_names(plan.shards), scanned, strict=True)))
    trained = lineage(run)
    if not (trained and any(f"-{plan.curation.identity}/" in prefix for prefix in trained.corpus.prefixes)):
        refuse_emptying(plan.curation.settings.max_removed, scanned)


@stage(**_DECLARED, outputs=("prefixes", "documents", "tokens"))
def tokenize(ctx: Context, texts: Shards) -> Corpus:
    """Store the tokenizer, and write each shard as a Megatron `.bin` and `.idx`.

    Args:
        texts: What `curate`, `extract` or `download` gave. Archives are read as they are.
    """
    if ctx.run.selected("tokenize") and ctx.settings.data.curate and texts.drops is None:
        # A flow of the user's own has left the call out, and its settings still ask for curated data.
        with context_of(ctx.run, "curate").running() as curating:
            texts = _curate(curating, texts)
    corpus = _synthetic(ctx.run) if kind_of(ctx.settings.data) == SYNTHETIC else _tokenize(ctx, texts)
    ctx.outputs(prefixes=corpus.prefixes, documents=corpus.documents, tokens=corpus.tokens)
    for own in corpus.by_name().values() or [corpus] * bool(corpus.prefixes):
        ctx.report.asset(posixpath.dirname(own.prefixes[0]), tokens=own.tokens)
    return corpus


def _tokenize(ctx: Context, texts: Shards) -> Corpus:
    run, plans = ctx.run, _begin(ctx)
    files = _with_extracted(plans, texts)
    tokenizer = plans[0].inherited or ctx.execute(tokenizer_work(run, files))[0]
    check_tokenizer_fits(run, tokenizer.digest)
    _require_the_models_own(ctx, plans[0], tokenizer)
    identities, shards = {}, {}
    for plan in plans:
        work = plan.tokens_work(tokenizer, files[plan.name], (texts.drops or {}).get(plan.name))
        _, unrecorded = plan.finished_tokens(tokenizer)
        records = {work.record_path(n): record for n, record in unrecorded.items()}
        run.files.write_many({path: each.encode(path, run.files.workdir) for path, each in records.items()})
        with errors_of(plan.name):
            shards[plan.name] = dict(zip(shard_names(plan.shards), ctx.execute(work), strict=True))
        identities[plan.name] = plan.fingerprint_of(work.folder)
    if run.selected("tokenize") and not run.dry:
        summarize(ctx, shards)
    corpora = {
        plan.name: _corpus(run, plan, identities[plan.name], tokenizer, shards[plan.name]) for plan in plans
    }
    corpus = corpora.get("") or Corpus.mixed(corpora)
    filled = {name: [n for n, shard in own.items() if shard.counts.tokens] for name, own in shards.items()}
    return _as_trained_on(ctx, plans, corpus, filled)


def _require_the_models_own(ctx: Context, plan: DataPlan, tokenizer: StoredTokenizer) -> None:
    """A tokenizer that is named beside `train.init_from` must give the same ids."""
    run = ctx.run
    if not (run.selected("tokenize") and (base := base_model(run))):
        return
    keep_base_model(run)
    if run.settings.data.tokenizer != "auto" and not plan.inherited:
        (own,) = ctx.execute(tokenizer_work(run, {}, tokenizer_of(run, base)))
        if own.digest != tokenizer.digest:
            raise Mistake(
                "train.init_from brings its own tokenizer, and data.tokenizer gives another. Leave that out.",
                Cause.TOKENIZER_CHANGED,
            )


def _as_trained_on(
    ctx: Context, plans: list[DataPlan], corpus: Corpus, names: dict[str, list[str]]
) -> Corpus:
    """The same tokens are the same data, so they keep the fingerprint that the run began training with.

    So does a mixture that has gained a corpus.
    """
    run, trained = ctx.run, lineage(ctx.run)
    if trained and trained.is_own and trained.corpus.prefixes:
        if differs := _difference(ctx, trained, plans, corpus, names):
            if run.settings.reaches("train"):
                raise identity_changed(run, [differs])
            ctx.report.note(f"This isn't what the run has trained on: {differs}.")
            return corpus
        corpus.fingerprint = trained.corpus.fingerprint
    elif trained and trained.corpus.prefixes and _takes_its_parents_data(run):
        _require_parents_tokens(_difference(ctx, trained, plans, corpus, names))
    for plan in plans if run.selected("tokenize") else ():
        plan.origins.keep(run)
    return corpus


def _require_parents_tokens(difference: str) -> None:
    if difference:
        raise Mistake(
            f"the fork takes its parent's data, and {difference}.\n"
            "Put that back, or name the data in the fork's own settings to train on it as it is now."
        )


def _takes_its_parents_data(run: Run) -> bool:
    """Chats that are packed for another context have other tokens."""
    asked = run.asked
    is_repacked = run.settings.data.format == "chat" and asked.train.model.model_dump()["context"]
    return bool(past_of(run).parent and run.selected("tokenize")) and not (
        run.dry or asked.data.model_fields_set or is_repacked
    )


def _difference(
    ctx: Context, trained: Lineage, plans: list[DataPlan], corpus: Corpus, names: dict[str, list[str]]
) -> str:
    before, now = (each.by_name() or {"": each} for each in (trained.corpus, corpus))
    changes = (
        _named(name, plans, difference(ctx, trained, before[name], now[name], names[name]))
        for name in now
        if name in before
    )
    return next(filter(None, changes), "" if before.keys() & now.keys() else "data.corpora differs")


def _named(corpus: str, plans: list[DataPlan], change: str) -> str:
    curated = any(plan.curation for plan in plans if plan.name == corpus)
    what = (f"data.corpora.{corpus}" if corpus else "data.source") + " or its curation" * curated
    return change.replace("data.source", what, 1)


def _corpus(
    run: Run, plan: DataPlan, identity: str, tokenizer: StoredTokenizer, shards: dict[str, TokenizedShard]
) -> Corpus:
    filled = [shard for shard in shards.values() if shard.counts.tokens]
    with errors_of(plan.name):
        if run.selected("tokenize"):
            refuse_bad_records(plan.data, {name: shard.irregular for name, shard in shards.items()})
        if not filled and any(
            shard.irregular.unanswered or shard.irregular.tied for shard in shards.values()
        ):
            raise Mistake(
                "every record is left out, since its prompt is too long or its two answers are the same. "
                "See train.model.context."
            )
        if not filled:
            raise Mistake(
                f"{'curation leaves' if plan.curation else 'the source holds'} no documents. Check "
                f"data.source, data.text_field{', data.curate' * bool(plan.curation)} "
                "and data.exclude_subsets."
            )
    return Corpus(
        fingerprint=identity,
        prefixes=[shard.prefix for shard in filled],
        shard_tokens=[shard.counts.tokens for shard in filled],
        documents=sum(shard.counts.documents for shard in filled),
        tokens=sum(shard.counts.tokens for shard in filled),
        tokenizer_dir=tokenizer.folder,
        vocab_size=tokenizer.vocab_size,
        eod_id=tokenizer.eod_id,
        start_id=tokenizer.start_id,
        added_ids=tokenizer.added_ids,
        special_ids=sorted(
            {*tokenizer.added_ids, *(token for shard in filled for token in shard.special_ids)}
        ),
        chat_template=chat_template(run, tokenizer) or None,
        digests=[shard.digest for shard in filled],
        tokenizer_digest=tokenizer.digest,
        shard_rows=[shard.rows for shard in filled if shard.rows],
        holds=plan.data.format if plan.data.format in ("pairs", "prompts") else None,
    )


def _synthetic(run: Run) -> Corpus:
    """A fork keeps its parent's tokenizer, though it reads no text."""
    trained = lineage(run)
    seen = trained.corpus if trained else None
    return Corpus(
        fingerprint=SYNTHETIC,
        prefixes=[],
        shard_tokens=[],
        documents=0,
        tokens=0,
        tokenizer_dir=seen.tokenizer_dir if seen else "",
        vocab_size=seen.vocab_size if seen else _GPT2_VOCABULARY,
        eod_id=seen.eod_id if seen else _GPT2_VOCABULARY - 1,
        start_id=seen.start_id if seen else None,
        tokenizer_digest=trained.tokenizer_digest if trained else "",
    )
