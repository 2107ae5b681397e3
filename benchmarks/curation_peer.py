"""datatrove, from files to its decisions.

    PYTHON curation_peer.py dedup|gopher|fineweb INPUT OUTPUT CORES LID

LID is the file of fastText's language model, which datatrove would download.
"""

import sys
from functools import partial

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, filters, formatters
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils import lid


def list_kept(documents, rank: int, world_size: int, folder: str) -> None:
    with open(f"{folder}/{rank}.kept", "w") as file:
        file.writelines(f"{document.id}\n" for document in documents)


def main(work: str, source: str, output: str, cores: str, language_model: str) -> None:
    lid.cached_asset_path_or_download = lambda *given, **more: language_model
    reader, workers, listing = JsonlReader(source), int(cores), partial(list_kept, folder=output)
    signatures, buckets, drops, passed = (
        f"{output}/{n}" for n in ("signatures", "buckets", "drops", "passed")
    )
    gopher = [filters.GopherRepetitionFilter(), filters.GopherQualityFilter()]
    lines = [filters.C4QualityFilter(filter_no_terminal_punct=False), filters.FineWebQualityFilter()]
    joining = [
        ([dedup.MinhashDedupBuckets(signatures, buckets)], dedup.MinhashConfig().num_buckets),
        ([dedup.MinhashDedupCluster(buckets, drops)], 1),
    ]
    signing = dedup.MinhashDedupSignature(signatures)
    steps = {
        "dedup": [([reader, signing], workers), *joining],
        "gopher": [([reader, *reversed(gopher), listing], workers)],
        "fineweb": [
            (
                [
                    reader,
                    filters.LanguageFilter("en"),
                    *gopher,
                    *lines,
                    JsonlWriter(passed, compression=None),
                    signing,
                ],
                workers,
            ),
            *joining,
            (
                [JsonlReader(passed), dedup.MinhashDedupFilter(drops), formatters.PIIFormatter(), listing],
                workers,
            ),
        ],
    }
    for number, (pipeline, tasks) in enumerate(steps[work]):
        logs = f"{output}/logs/{number}"
        LocalPipelineExecutor(pipeline, tasks, min(tasks, workers), logs, start_method="fork").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
