"""Keep the top share of all shards' scores, and write each shard's final drop list. It reads no text."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jobs.contract import program
from jobs.contract.curation import EXAMPLES_A_RULE, shard_file
from jobs.contract.quality import Cut, CutRequest, ScoredText
from jobs.data.curation.applying import kept_documents, write_drops
from jobs.data.curation.quality.score import SAMPLES, SCORE

_BINS = 30
_HALF = 16
_SIGN = np.uint32(1 << 31)


def cut_scores(request: CutRequest) -> Cut:
    """Find the threshold in two passes over the scores, and apply it in a third."""
    total = sum(each.drops.documents - each.dropped for each in request.confirmed)
    if not total:
        return Cut(shards=request.confirmed)
    threshold, tied, wanted = _threshold(request, max(1, round(request.keep * total)))
    edges, counts = np.histogram_bin_edges([], _BINS, request.score_range), np.zeros((2, _BINS), np.int64)
    cut, ties_before = Cut(shards=[], threshold=threshold), 0
    for number, (shard, scores) in enumerate(zip(request.confirmed, _scores(request), strict=True)):
        stays, ties = scores > threshold, np.flatnonzero(scores == threshold)
        # A classifier that is sure of many gives them one score, and no shard may be preferred.
        stays[ties] = np.diff(np.floor((ties_before + np.arange(len(ties) + 1)) / tied * wanted)) > 0
        ties_before += len(ties)
        counts += [np.histogram(scores[side], edges)[0] for side in (stays, ~stays)]
        kept = kept_documents(shard.drops)
        kept[kept.copy()] = stays
        path, low = shard_file(request.folder, number, "drops"), int((~stays).sum())
        drops = write_drops(path, kept, shard.drops.redactions, request.redacted_kinds)
        cut.shards.append(
            shard.model_copy(update={"drops": drops, "dropped": shard.dropped + low, "low_quality": low})
        )
        samples = SAMPLES.validate_json(Path(shard_file(request.scores, number, "samples")).read_bytes())
        cut.kept_examples = _extremes(cut.kept_examples + [each for each in samples if kept[each.document]])
        cut.removed_examples = _extremes(cut.removed_examples + [e for e in samples if not kept[e.document]])
    cut.histogram = list(zip(((edges[1:] + edges[:-1]) / 2).tolist(), *counts.tolist(), strict=True))
    return cut


def _scores(request: CutRequest) -> Iterator[np.ndarray]:
    return (
        np.fromfile(shard_file(request.scores, n, "scores"), SCORE) for n in range(len(request.confirmed))
    )


def _threshold(request: CutRequest, wanted: int) -> tuple[float, int, int]:
    """The lowest of the `wanted` best scores, how many documents have it, and how many of those are wanted.

    It is found half its bits at a time, so that only one shard's scores are ever in memory.
    """
    found = 0
    for shift in (_HALF, 0):
        counts = np.zeros(1 << _HALF, np.int64)
        for bits in (scores.view(np.uint32) for scores in _scores(request)):
            keys = np.where(bits & _SIGN, ~bits, bits | _SIGN)
            halves = keys >> _HALF if shift else keys[keys >> _HALF == found] & 0xFFFF
            counts += np.bincount(halves, minlength=len(counts))
        half = len(counts) - 1 - int(np.cumsum(counts[::-1]).searchsorted(wanted))
        found, wanted = found << _HALF | half, wanted - int(counts[half + 1 :].sum())
    key = np.uint32(found)
    return float((key ^ _SIGN if key & _SIGN else ~key).view(SCORE)), int(counts[half]), wanted


def _extremes(samples: list[ScoredText]) -> list[ScoredText]:
    """The best few and the worst few, so both those beside the cut and those far from it."""
    ordered = sorted(samples, key=lambda each: -each.score)
    return ordered[:EXAMPLES_A_RULE] + ordered[EXAMPLES_A_RULE:][-EXAMPLES_A_RULE:]


if __name__ == "__main__":
    program.main(CutRequest, cut_scores)
