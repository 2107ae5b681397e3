"""Tell the user what curation removed, and why."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from jobs.contract.curation import EXAMPLES_A_RULE, REASONS
from tasks.data.curation import Curated
from tasks.reporting.views import Table
from tasks.runtime.context import Context

_MOST_ROWS = 200


def report_curation(ctx: Context, corpora: dict[str, Curated]) -> None:
    rules = {name: _by_rule(own) for name, own in corpora.items()}
    counts = {name: _counts(corpora[name], rules[name]) for name in corpora}
    total = {key: sum(own[key] for own in counts.values()) for key in ("documents", "kept", *REASONS)}
    ctx.outputs(**_as_outputs(total))
    if any(corpora):
        ctx.outputs(corpora={name: _as_outputs(own) for name, own in counts.items()})
    if ctx.run.dry:
        return
    removed = ", ".join(f"{total[reason]:,} {reason}" for reason in REASONS if total[reason]) or "none"
    ctx.report.headline(
        "curation", f"kept {total['kept']:,} of {total['documents']:,} documents; removed {removed}"
    )
    by_rule = [
        {"corpus": name, "reason": reason, "rule": rule, "documents": count}
        for name, own in rules.items()
        for (reason, rule), count in own.most_common()
        if count
    ]
    tables = {
        "corpus": ("Curation by corpus", [{"corpus": name, **own} for name, own in counts.items()]),
        "rule": ("Removed documents by rule", by_rule),
        "examples": ("Examples of removed documents", list(_examples(corpora))),
    }
    for key, (title, rows) in tables.items():
        shown = [row | {"corpus": row["corpus"] or "(all)"} for row in rows[:_MOST_ROWS]]
        if shown:
            ctx.report.publish(Table(key=f"curation-{key}", title=title, rows=shown))


def _by_rule(corpus: Curated) -> Counter[tuple[str, str]]:
    rules = Counter(
        {(kind, ""): sum(getattr(each, kind) for each in corpus.confirmed) for kind in ("exact", "near")}
    )
    for shard in corpus.scanned:
        rules.update(
            {(reason, rule): count for reason, own in shard.rules.items() for rule, count in own.items()}
        )
    return rules


def _counts(corpus: Curated, rules: Counter[tuple[str, str]]) -> dict[str, int]:
    documents = sum(shard.documents for shard in corpus.scanned)
    removed = {reason: sum(count for key, count in rules.items() if key[0] == reason) for reason in REASONS}
    return {
        "documents": documents,
        "kept": documents - sum(each.dropped for each in corpus.confirmed),
        **removed,
    }


def _as_outputs(counts: dict[str, int]) -> dict[str, Any]:
    return {
        "documents": counts["documents"],
        "kept": counts["kept"],
        "removed": {n: counts[n] for n in REASONS},
    }


def _examples(corpora: dict[str, Curated]) -> Iterator[dict[str, Any]]:
    shards = [f"{corpus}: " * bool(corpus) + name for corpus, own in corpora.items() for name in own.names]
    for corpus, own in corpora.items():
        shown = Counter[tuple[str, str]]()
        for name, scanned, confirmed in zip(*own, strict=True):
            for example in confirmed.examples + scanned.examples:
                shown[example.reason, example.rule] += 1
                if shown[example.reason, example.rule] <= EXAMPLES_A_RULE:
                    first = example.original
                    yield {
                        "corpus": corpus,
                        "reason": example.reason,
                        "why": f"repeats {shards[first[0]]}, document {first[1] + 1}"
                        if first
                        else example.rule,
                        "where": f"{name}, document {example.document + 1}",
                        "text": example.text,
                    }
