"""Refuse work that the disk can't hold, before it starts."""

from collections import Counter

from blocks.cluster import Files
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.shards import SourceFile
from tasks.data.plan import PACKED, DataPlan
from tasks.runtime.run import Run

# The Pile's: 11 GB unpack to 43, and GPT-2's tokens take two bytes for about 3.5 of text.
_UNPACKED_RATIO = 3.9
_TOKENS_RATIO = 0.57
# Signatures and keys take about 450 bytes a document, and a web page has 3 kB of text.
_SIGNATURES_RATIO = 0.15


def check_disk(run: Run, plans: list[DataPlan]) -> None:
    if not run.settings.data.check_disk or not (plans := [plan for plan in plans if plan.untokenized]):
        return
    total = sum((Counter(_needs(run, plan)) for plan in plans), Counter[str]())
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


def _needs(run: Run, plan: DataPlan) -> dict[str, float]:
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


def _text_size(file: SourceFile) -> float:
    return (file.size or 0) * (_UNPACKED_RATIO if PACKED.search(file.name) else 1)


def _written(files: Files, folders: list[str], ending: str = "") -> int:
    listed = files.list_many(folders).values()
    return sum(info.size for entries in listed for name, info in entries.items() if name.endswith(ending))


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
