"""What the data stages refuse before any job, and the packages that their jobs need."""

import re

from jobs.contract.errors import Mistake
from jobs.contract.suggest import did_you_mean
from jobs.contract.tokenizer_files import is_model_file
from tasks.data.chats import given_template
from tasks.data.disk import check_disk
from tasks.data.origins import errors_of
from tasks.data.paths import MISSING
from tasks.data.plan import DataPlan, data_plans
from tasks.data.sources import PILE, SAMPLE, SYNTHETIC, is_local, kind_of
from tasks.runtime.job_code import check_extras
from tasks.runtime.run import Run
from tasks.runtime.work import Packages
from tasks.settings import RunSettings

_RAW_PAGES = re.compile(r"[.]warc([.](zstd?|gz|gzip|bz2|xz|zip))*$", re.IGNORECASE)


def data_packages(settings: RunSettings) -> Packages:
    data = settings.data
    return Packages(("corpus", *["chat"] * (data.format == "chat"), *["curation"] * bool(data.curate)))


def check_data(run: Run) -> None:
    run.once("data checked", lambda: _check_data(run))


def _check_data(run: Run) -> None:
    if kind_of(run.settings.data) == SYNTHETIC:
        return
    if run.settings.data.chat_template and run.settings.data.format != "chat":
        raise Mistake("data.chat_template is for data.format: chat. Set that as well.")
    plans = data_plans(run)
    for plan in plans:
        with errors_of(plan.name):
            _check_source(run, plan)
            _check_tokenizer(plan)
        _check_curation(plan)
    if not run.dry:
        _check_named_files(run, plans)
    check_disk(run, plans)
    run.packages["data"] = _what_the_files_need(plans)
    check_extras(run.cluster, run.packages["data"].extras)


def _check_source(run: Run, plan: DataPlan) -> None:
    data, listing = plan.data, plan.origins.listing
    if data.format == "chat" and (
        kind_of(data) in (SAMPLE, PILE) or any(each.tokenized for each in plan.shards)
    ):
        raise Mistake(
            "data.format is chat, and data.source holds none. Name JSONL or Parquet files, or a data set."
        )
    if listing.error and listing.error.cause == MISSING and _lacks_files(run, plan):
        raise listing.error


def _check_named_files(run: Run, plans: list[DataPlan]) -> None:
    """Refuse a chat template or a checksum whose file isn't there. A dry run sees no files to judge by."""
    given_template(run)
    for plan in plans:
        downloads = {file.name for file in plan.origins.listing.record.files if not is_local(file.location)}
        if kind_of(plan.data) != PILE and (unknown := plan.data.sha256.keys() - downloads):
            with errors_of(plan.name):
                raise Mistake(
                    f'data.sha256 names "{min(unknown)}", which is none of the downloads.'
                    + did_you_mean(min(unknown), downloads)
                )


def _lacks_files(run: Run, plan: DataPlan) -> bool:
    needed = {file.location for n in plan.unread for file in plan.shards[n].files if is_local(file.location)}
    return len(run.files.stat_many(list(needed))) < len(needed)


def _check_tokenizer(plan: DataPlan) -> None:
    tokenizer = plan.origins.tokenizer
    if tokenizer.error and not plan.tokenizer:
        raise tokenizer.error
    if tokenizer.record.vocab_size and not plan.inherited and any(shard.tokenized for shard in plan.shards):
        raise Mistake(
            "data.tokenizer: .bin files need the tokenizer that made them, not a newly trained one."
        )
    if plan.data.vocab_size and not tokenizer.record.vocab_size:
        raise Mistake(
            "data.vocab_size is the size of a trained tokenizer. Remove it, or set data.tokenizer to train."
        )


def _check_curation(plan: DataPlan) -> None:
    if (criteria := plan.origins.criteria) is None:
        return
    if criteria.error and criteria.error.cause != MISSING:
        raise criteria.error
    if tokenized := [shard.files[0].location for shard in plan.shards if shard.tokenized]:
        fix = (
            f"Set data.corpora.{plan.name}.curate to false"
            if plan.name
            else "Give its text, or leave data.curate out"
        )
        raise Mistake(f"data.curate: {tokenized[0]} is tokenized already, so it can't be curated. {fix}.")


def _what_the_files_need(plans: list[DataPlan]) -> Packages:
    converts = any(map(is_model_file, plans[0].origins.tokenizer.record.files))
    extras = {"converters": "sentencepiece"} if converts else {}
    if any(_RAW_PAGES.search(file.location) for plan in plans for file in plan.origins.listing.record.files):
        extras["warc"] = "resiliparse"
    if any(plan.curation and plan.curation.criteria.tasks for plan in plans):
        extras["eval"] = "lm_eval"
    # "chat" has transformers without torch.
    return Packages(("chat",) * converts, extras)
