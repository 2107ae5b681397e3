import os
from unittest.mock import patch

import numpy as np

from benchmarks import curation_jobs
from jobs.contract.curate_settings import CurateSettings
from jobs.contract.curation import BenchmarkRequest
from jobs.contract.shards import Input
from jobs.data.curation.benchmarks import index_benchmarks
from jobs.data.curation.confirm import confirm_shard
from jobs.data.curation.match import match_range
from jobs.data.curation.scan import scan_shard
from tests.data.support import jsonl, save

PROGRAMS = {"scan": scan_shard, "match": match_range, "confirm": confirm_shard}
PROSE = (
    "The harbour town wakes early, and the ferry leaves at six with the post and whoever has business "
    "across the water. Fishermen mend their nets along the wall while gulls argue over scraps. By noon the "
    "market has sold most of its bread, and children run home from school through narrow lanes that smell "
    "of tar. Evening brings the boats back, heavy with herring, and the lamps are lit one after another."
)


def launch(module, request, count):
    records = []
    for element in range(count):
        with patch.dict(os.environ, PF_ELEMENT=str(element)):
            records.append(PROGRAMS[module](request).model_dump())
    return records


def index(folder, *files):
    inputs = [Input(path=str(path), label=path.name) for path in files]
    return index_benchmarks(BenchmarkRequest(files=inputs, tasks=[], path=str(folder / "ngrams")))


class Curated:
    """Each shard is a list of texts."""

    def __init__(self, folder, *shards, ranges=0, benchmarks=None, filter_files=None, **settings):
        files = [save(folder / f"{number}.jsonl", jsonl(texts)) for number, texts in enumerate(shards)]
        chosen, more = (
            CurateSettings(**settings),
            {"benchmarks": benchmarks, "filter_files": filter_files or {}},
        )
        self.scanned = curation_jobs.scan(launch, files, folder, chosen, **more)
        self.confirmed = curation_jobs.join(launch, files, folder, chosen, self.scanned, ranges)
        self.dropped = [np.fromfile(each["drops"]["path"], "<u4").tolist() for each in self.confirmed]
        self.exact, self.near = (sum(each[kind] for each in self.confirmed) for kind in ("exact", "near"))
