"""What the data stages refuse before any job, and the packages that their jobs need."""

import re
from collections import Counter

from blocks.cluster import Files
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.filters import registration_of
from jobs.contract.languages import FASTTEXT_EXTRA
from jobs.contract.shards import SourceFile
from jobs.contract.suggest import did_you_mean
from jobs.contract.tokenizer_files import is_model_file
from tasks.data.curation_checks import check_rules_suit_format
from tasks.data.origins import errors_of
from tasks.data.plan import PACKED, DataPlan, data_plans
from tasks.data.sources import PILE, SAMPLE, SYNTHETIC, addresses, is_local, kind_of, list_source
from tasks.data.tokenizer import given_template
from tasks.lineage.past import visible
from tasks.runtime.job_code import check_extras
from tasks.runtime.run import Run
from tasks.runtime.work import Packages
from tasks.settings import RunSettings

_RAW_PAGES = re.compile(r"[.]warc([.](zstd?|gz|gzip|bz2|xz|zip))*$", re.IGNORECASE)
# The Pile's: 11 GB unpack to 43, and GPT-2's tokens take two bytes for about 3.5 of text.
_UNPACKED_RATIO = 3.9
_TOKENS_RATIO = 0.57
# Signatures and keys take about 450 bytes a document, and a web page has 3 kB of text.
_SIGNATURES_RATIO = 0.15


def data_packages(settings: RunSettings) -> Packages:
    data, has_chats = settings.data, settings.completed().data.format != "text"
    return Packages(("corpus", *["chat"] * has_chats, *["curation"] * bool(data.curate)))


def check_data(run: Run) -> None:
    run.once("data checked", lambda: _check_data(run))


def _check_data(run: Run) -> None:
    if kind_of(run.settings.data) == SYNTHETIC:
        return
    if "[secret]" in str(run.settings.data.model_dump(include={"source", "mirror", "corpora"})):
        raise Mistake(
            "The address of the parent's data had a password or a signature, which isn't stored. "
            "Give it in the fork's data.source."
        )
    if run.settings.data.chat_template and run.settings.data.format == "text":
        raise Mistake("data.chat_template is for data.format: chat. Set that as well.")
    plans = data_plans(run)
    for plan in plans:
        with errors_of(plan.name):
            _check_source(run, plan)
            _check_tokenizer(plan)
        _check_curation(plan)
    if not run.dry:
        _check_named_files(run, plans)
    _check_disk(run, plans)
    run.packages["data"] = _what_the_files_need(plans, run.dry)
    check_extras(run.cluster, run.packages["data"].extras)


def _check_source(run: Run, plan: DataPlan) -> None:
    data, listing = plan.data, plan.origins.listing
    if data.format != "text" and (
        kind_of(data) in (SAMPLE, PILE) or any(each.tokenized for each in plan.shards)
    ):
        raise Mistake(
            f"data.format is {data.format}, and data.source holds none. "
            "Name JSONL or Parquet files, or a data set."
        )
    if listing.error and listing.error.cause == Cause.MISSING_INPUT and _lacks_files(run, plan):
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
    # What was made of a tiktoken file earlier may have had another family's rule.
    is_unusable = tokenizer.error and tokenizer.error.cause == Cause.TOKENIZER_CHANGED and not plan.inherited
    if tokenizer.error and (is_unusable or not plan.tokenizer):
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
    check_rules_suit_format(plan.data)
    if criteria.error and criteria.error.cause != Cause.MISSING_INPUT:
        raise criteria.error
    if tokenized := [shard.files[0].location for shard in plan.shards if shard.tokenized]:
        fix = (
            f"Set data.corpora.{plan.name}.curate to false"
            if plan.name
            else "Give its text, or leave data.curate out"
        )
        raise Mistake(f"data.curate: {tokenized[0]} is tokenized already, so it can't be curated. {fix}.")


def _what_the_files_need(plans: list[DataPlan], is_dry: bool) -> Packages:
    """A dry run takes any classifier for a file, so it asks for no extra on that account."""
    converts = any(map(is_model_file, plans[0].origins.tokenizer.record.files))
    extras = {"converters": "sentencepiece"} if converts else {}
    if any(_RAW_PAGES.search(file.location) for plan in plans for file in plan.origins.listing.record.files):
        extras["warc"] = "resiliparse"
    # "chat" has transformers without torch.
    groups = ["chat"] * converts
    for curation in filter(None, (plan.curation for plan in plans)):
        criteria, quality = curation.criteria, curation.settings.quality
        extras |= {"eval": "lm_eval"} if criteria.tasks else {}
        for name in curation.settings.filters:
            extras |= registration_of(name).extras
        if criteria.has_fasttext_model and not is_dry:
            extras |= FASTTEXT_EXTRA
        elif quality:
            groups += ["torch", "model"] if quality.model else ["quality"]
    return Packages(tuple(groups), extras)


def _check_disk(run: Run, plans: list[DataPlan]) -> None:
    if not run.settings.data.check_disk or not (plans := [plan for plan in plans if plan.untokenized]):
        return
    total = sum((Counter(_bytes_to_write(run, plan)) for plan in plans), Counter[str]())
    needs = {stage: size for stage, size in total.items() if run.selected(stage)}
    removed = run.settings.data.remove_archives and "extract" in needs
    freed = min(needs.get("download", 0), needs.get("tokenize", 0)) if removed else 0
    needed, free = sum(needs.values()) - freed, run.files.free_bytes(run.data_dir)
    if needed > free:
        parts = ", ".join(f"{stage} {_amount(size)}" for stage, size in needs.items())
        first = "Leave extract out of the stages, take" if "extract" in needs else "Take"
        raise Mistake(
            f"data: the disk of {run.data_dir} has {_amount(free)} free, and this needs about "
            f"{_amount(needed)} ({parts}).\n{first} fewer data.shards, or free some space. "
            "If the estimate is too high for this data, set data.check_disk to false.",
            Cause.DISK_FULL,
        )


def _bytes_to_write(run: Run, plan: DataPlan) -> dict[str, float]:
    """What each stage has yet to write. What an unfinished job has written is used or replaced."""
    downloads = {each.path: each.source.size or 0 for number in plan.unread for each in plan.fetched(number)}
    packed = [
        file for number in plan.unread for file in plan.shards[number].files if PACKED.search(file.name)
    ]
    texts = [file for n in plan.untokenized if not plan.shards[n].tokenized for file in plan.shards[n].files]
    uncurated = [
        f for n in (plan.curation.unfinished() if plan.curation else ()) for f in plan.shards[n].files
    ]
    wide = 2 if plan.tokenizer and plan.tokenizer.vocab_size >= 65500 else 1
    tokens_folder = plan.tokenizer and plan.tokens_work(plan.tokenizer, {}).folder
    download_folders = {path.rpartition("/")[0] for path in downloads}
    return {
        "download": sum(downloads.values()) - _written(run.files, list(download_folders)),
        "extract": sum(map(_text_size, packed)) - _written(run.files, [plan.texts_folder], ".part"),
        "curate": sum(map(_text_size, uncurated)) * _SIGNATURES_RATIO,
        "tokenize": sum(map(_text_size, texts)) * _TOKENS_RATIO * wide
        - (_written(run.files, [tokens_folder], ".part") if tokens_folder else 0),
    }


def estimate_tokens(run: Run) -> int:
    """For a dry run, by the size of the source's files. 0 unless they are all on this machine's disks."""
    seen, total = visible(run), 0.0
    for data in run.settings.data.by_corpus().values():
        kind = kind_of(data)
        if not (seen and (kind == SAMPLE or (kind == "files" and all(map(is_local, addresses(data)))))):
            return 0
        try:
            files = list_source(seen, data).files
        except Mistake:
            return 0
        # Both kinds of file have two bytes for a token, as the disk check counts them.
        texts = (file for file in files if not file.name.endswith((".bin", ".idx")))
        total += sum(map(_text_size, texts)) * _TOKENS_RATIO / 2
        total += sum(file.size or 0 for file in files if file.name.endswith(".bin")) / 2
    return round(total)


def _text_size(file: SourceFile) -> float:
    return (file.size or 0) * (_UNPACKED_RATIO if PACKED.search(file.name) else 1)


def _written(files: Files, folders: list[str], ending: str = "") -> int:
    listed = files.list_many(folders).values()
    return sum(info.size for entries in listed for name, info in entries.items() if name.endswith(ending))


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
