"""Tell the user what the tokenized shards hold."""

from collections import Counter, defaultdict
from typing import Any

from jobs.contract.data import DataSettings
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.shards import Counts, Irregularities, TokenizedShard
from jobs.contract.suggest import did_you_mean
from tasks.lineage.past import past_of
from tasks.reporting.views import Table
from tasks.runtime.context import Context

_LISTED = 200


def summarize(ctx: Context, corpora: dict[str, dict[str, TokenizedShard]]) -> None:
    """`corpora` has each corpus's shards by their names."""
    named = {
        f"{corpus}: " * bool(corpus) + n: shard for corpus, own in corpora.items() for n, shard in own.items()
    }
    shards, parts = list(named.values()), defaultdict(list)
    total = Counts.total(shard.counts for shard in shards)
    ctx.report.headline("data", f"{total.tokens:,} tokens in {total.documents:,} documents")
    if any(corpora):
        totals = {name: Counts.total(each.counts for each in own.values()) for name, own in corpora.items()}
        ctx.report.publish(
            _table("corpus", [{"corpus": n, **counts.model_dump()} for n, counts in totals.items()])
        )
        ctx.outputs(corpora={name: counts.model_dump() for name, counts in totals.items()})
    for name, counts in (pair for shard in shards for pair in shard.subsets.items()):
        parts[name].append(counts)
    subsets = {name: Counts.total(parts[name]) for name in sorted(parts)}
    by_shard = [
        {
            "shard": name,
            **shard.counts.model_dump(),
            **shard.irregular.model_dump(include={"empty", "bad", "repaired"}),
        }
        for name, shard in named.items()
    ]
    ctx.report.publish(_table("shard", by_shard))
    if any(subsets):
        column = "subset" if any(corpora) else ctx.settings.data.subset_field.rpartition(".")[2]
        rows = [{column: name or "(none)", **counts.model_dump()} for name, counts in subsets.items()]
        ctx.report.publish(_table("subset", rows))
    excluded = sum((Counter(shard.irregular.excluded) for shard in shards), Counter[str]())
    tallies = {
        "empty_documents": (sum(s.irregular.empty for s in shards), "Empty or null texts skipped"),
        "bad_records": (sum(s.irregular.bad for s in shards), "Bad records skipped"),
        "repaired_documents": (
            sum(s.irregular.repaired for s in shards),
            "Texts with lone surrogates replaced",
        ),
        "truncated_chats": (sum(s.irregular.truncated for s in shards), "Chats cut to train.model.context"),
        "unanswered_chats": (
            sum(s.irregular.unanswered for s in shards),
            "Chats left out, whose prompt leaves no room for an answer in train.model.context",
        ),
        "tied_pairs": (sum(s.irregular.tied for s in shards), "Pairs left out, whose answers are the same"),
        "excluded_documents": (excluded.total(), "Documents in subsets that were left out"),
        "rerouted_documents": (
            sum(shard.rerouted for shard in shards),
            "Documents sent to tokenizers, for characters that gigatoken may get wrong",
        ),
    }
    for key, (count, meaning) in tallies.items():
        if count:
            ctx.outputs(**{key: count})
            ctx.report.note(f"{meaning}: {count:,}.")
    for name in dict.fromkeys(
        n for data in ctx.settings.data.by_corpus().values() for n in data.exclude_subsets
    ):
        if name not in excluded:
            _no_such_subset(ctx, name, [each for each in subsets if each], bool(excluded))


def _no_such_subset(ctx: Context, name: str, subsets: list[str], has_excluded: bool) -> None:
    """A few shards may well lack a subset. A misspelt name or field leaves in what was meant to go."""
    text = f'No document is in the subset "{name}".'
    meant = did_you_mean(name, subsets, cutoff=0.8)
    if (meant or not (subsets or has_excluded)) and not past_of(ctx.run).begun:
        fix = meant or " None has data.subset_field at all, so set that."
        raise Mistake(f"data.exclude_subsets: {text}{fix}")
    ctx.report.note(text)


def refuse_bad_records(data: DataSettings, shards: dict[str, Irregularities]) -> None:
    """The shards may have been made by a run that allowed more."""
    for name, irregular in shards.items():
        if irregular.bad > data.max_bad_records:
            raise Mistake(
                f"{name} has {irregular.bad:,} bad records, the first in {irregular.first_bad}.\n"
                "Fix the file, or raise data.max_bad_records to skip such records.",
                Cause.BAD_RECORD,
            )


def _table(by: str, rows: list[dict[str, Any]]) -> Table:
    part = f": the first {_LISTED} of {len(rows):,}" if len(rows) > _LISTED else ""
    return Table(key=f"tokens-by-{by}", title=f"Tokens by {by}{part}", rows=rows[:_LISTED])
