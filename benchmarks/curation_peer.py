"""datatrove, from files to its decisions: PYTHON curation_peer.py dedup|gopher INPUT OUTPUT CORES."""

import sys
from functools import partial

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, filters
from datatrove.pipeline.readers import JsonlReader


def list_kept(documents, rank: int, world_size: int, folder: str) -> None:
    with open(f"{folder}/{rank}.kept", "w") as file:
        file.writelines(f"{document.id}\n" for document in documents)


def main(work: str, source: str, output: str, cores: str) -> None:
    reader, workers = JsonlReader(source), int(cores)
    signatures, buckets = f"{output}/signatures", f"{output}/buckets"
    gopher = [filters.GopherQualityFilter(), filters.GopherRepetitionFilter()]
    steps = {
        "dedup": [
            ([reader, dedup.MinhashDedupSignature(signatures)], workers),
            ([dedup.MinhashDedupBuckets(signatures, buckets)], dedup.MinhashConfig().num_buckets),
            ([dedup.MinhashDedupCluster(buckets, f"{output}/drops")], 1),
        ],
        "gopher": [([reader, *gopher, partial(list_kept, folder=output)], workers)],
    }
    for number, (pipeline, tasks) in enumerate(steps[work]):
        logs = f"{output}/logs/{number}"
        LocalPipelineExecutor(pipeline, tasks, min(tasks, workers), logs, start_method="fork").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
