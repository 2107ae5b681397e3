"""Curation's jobs in their order: scan each shard, join the keys, and confirm each shard's duplicates."""

from typing import NamedTuple

from jobs.contract.curation import KEYS_A_RANGE, Confirmed, Scanned
from tasks.data.arrays import Inputs
from tasks.data.curation import CurationPlan
from tasks.data.origins import errors_of
from tasks.data.plan import DataPlan
from tasks.data.sources import shard_names
from tasks.data.summary import refuse_bad_records
from tasks.runtime.context import Context


class Curated(NamedTuple):
    """A corpus's shards, in order."""

    names: list[str]
    scanned: list[Scanned]
    confirmed: list[Confirmed]


def curate_corpora(ctx: Context, plans: list[DataPlan], texts: dict[str, Inputs]) -> dict[str, Curated]:
    done: dict[str, Curated] = {}
    for plan in plans:
        if not (curation := plan.curation):
            continue
        if plan.origins.criteria and (error := plan.origins.criteria.error):
            ctx.report.note(f"Going by the filters and benchmarks as they were last seen. {error}")
        # What was finished a moment ago may have to be done again.
        files, names = plan.archives(range(len(plan.shards))) | texts[plan.name], shard_names(plan.shards)
        with errors_of(plan.name):
            scanned = _scan(ctx, curation, files)
            refuse_bad_records(
                plan.data, {name: each.irregular for name, each in zip(names, scanned, strict=True)}
            )
        earlier = [shard for each in curation.compared[:-1] for shard in done[each.corpus].scanned]
        done[plan.name] = Curated(names, scanned, _confirm(ctx, curation, files, scanned, earlier))
    return done


def _scan(ctx: Context, plan: CurationPlan, texts: Inputs) -> list[Scanned]:
    benchmarks = None
    if work := plan.benchmarks_work():
        [benchmarks] = ctx.execute(work)
    return ctx.execute(plan.scan_work(texts, benchmarks))


def _confirm(
    ctx: Context, plan: CurationPlan, texts: Inputs, scanned: list[Scanned], earlier: list[Scanned]
) -> list[Confirmed]:
    ranges = -(-sum(shard.keys for shard in earlier + scanned) // KEYS_A_RANGE)
    if ranges and len(plan.confirmed()) < len(scanned):
        ctx.execute(plan.match_work(ranges))
    return ctx.execute(plan.confirm_work(texts, scanned, ranges))
