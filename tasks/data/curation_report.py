"""Tell the user what curation removed, and why."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from jobs.contract.curation import EXAMPLES_A_RULE, REASONS
from tasks.data.curation import Curated
from tasks.data.quality import Ranked
from tasks.reporting.views import LineChart, Table
from tasks.runtime.context import Context

_MOST_ROWS = 200
_USEFUL_ACCURACY = 0.6


def report_curation(ctx: Context, corpora: dict[str, Curated]) -> None:
    rules = {name: _by_rule(own) for name, own in corpora.items()}
    counts = {name: _counts(corpora[name], rules[name]) for name in corpora}
    total = {key: sum(own[key] for own in counts.values()) for key in ("documents", "kept", *REASONS)}
    ctx.outputs(**_as_outputs(total), redacted=(redacted := _redacted(corpora.values())))
    if any(corpora):
        ctx.outputs(
            corpora={n: _as_outputs(own) | {"redacted": _redacted([corpora[n]])} for n, own in counts.items()}
        )
    if ctx.run.dry:
        return
    removed = ", ".join(f"{total[reason]:,} {reason}" for reason in REASONS if total[reason]) or "none"
    ctx.report.headline(
        "curation", f"kept {total['kept']:,} of {total['documents']:,} documents; removed {removed}"
    )
    if redacted:
        ctx.report.headline("redacted", ", ".join(f"{count:,} {kind}" for kind, count in redacted.items()))
    for number, (name, own) in enumerate(corpora.items()):
        if own.ranked:
            _report_quality(ctx, name, f"-{number}" * bool(name), own.ranked, own.names)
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


def _report_quality(ctx: Context, corpus: str, ending: str, ranked: Ranked, shards: list[str]) -> None:
    """`ending` tells this corpus's views from the others'."""
    (classifier, cut), of = ranked, f" of {corpus}" * bool(corpus)
    told = f"kept scores from {cut.threshold:.2f} up"
    if (accuracy := classifier.accuracy) is not None:
        told += (
            f"; the classifier tells {classifier.good:,} examples from {classifier.sampled:,} documents "
            f"with a held-out accuracy of {accuracy:.1%}"
        )
        told += ", which is little better than chance" * (accuracy < _USEFUL_ACCURACY)
        ctx.outputs(**{f"quality_accuracy{f'_{corpus}' * bool(corpus)}": round(accuracy, 4)})
    ctx.report.headline(f"quality{ending}", told, label=f"quality{of}")
    series = {
        side: [(round(each[0], 3), float(each[column])) for each in cut.histogram]
        for column, side in ((1, "kept"), (2, "removed"))
    }
    labels = {"title": f"Quality scores{of}", "x_label": "score", "y_label": "documents"}
    ctx.report.publish(LineChart(key=f"curation-scores{ending}", series=series, **labels))
    rows: list[dict[str, Any]] = [
        {
            "side": side,
            "score": round(e.score, 2),
            "where": f"{shards[e.shard]}, document {e.document + 1}",
            "text": e.text,
        }
        for side, examples in (("kept", cut.kept_examples), ("removed", cut.removed_examples))
        for e in examples
    ]
    ctx.report.publish(
        Table(key=f"curation-cut{ending}", title=f"Examples on each side of the cut{of}", rows=rows)
    )


def _redacted(corpora: Iterable[Curated]) -> dict[str, int]:
    counts = Counter[str]()
    for shard in (shard for corpus in corpora for shard in corpus.confirmed):
        counts.update(shard.drops.redacted)
    return dict(counts)


def _by_rule(corpus: Curated) -> Counter[tuple[str, str]]:
    after_scan = {"exact": "exact", "near": "near", "quality": "low_quality"}
    rules = Counter(
        {
            (reason, ""): sum(getattr(e, field) for e in corpus.confirmed)
            for reason, field in after_scan.items()
        }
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
        for name, scanned, confirmed in zip(own.names, own.scanned, own.confirmed, strict=True):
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
