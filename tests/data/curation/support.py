import json
import os
from unittest.mock import patch

import numpy as np

from benchmarks import curation_jobs
from jobs.contract.curate_settings import CurateSettings
from jobs.contract.curation import BenchmarkRequest
from jobs.contract.data import ReadingSettings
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
GERMAN = (
    "Die kleine Hafenstadt erwacht sehr früh, und die Fähre legt um sechs Uhr mit der Post ab. Entlang der "
    "Mauer flicken die Fischer ihre Netze, während sich Möwen um Abfälle streiten. Gegen Mittag hat der "
    "Markt fast sein ganzes Brot verkauft. Kinder laufen durch enge Gassen nach Hause, die nach Teer "
    "riechen. Am Abend kehren die Boote schwer beladen zurück, und überall werden Lampen angezündet."
)
ENGLISH = PROSE + " Nobody in the village would wish to live anywhere else. Some have tried, and came back."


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
    """Each shard is a list of texts, or of records in another format."""

    def __init__(
        self, folder, *shards, ranges=0, benchmarks=None, filter_files=None, format="text", **settings
    ):
        written = jsonl if format == "text" else lambda records: "\n".join(map(json.dumps, records)).encode()
        self.files = files = [save(folder / f"{n}.jsonl", written(each)) for n, each in enumerate(shards)]
        chosen = CurateSettings(**settings)
        more = {"filter_files": filter_files or {}, "reading": ReadingSettings(format=format)}
        self.scanned = curation_jobs.scan(launch, files, folder, chosen, benchmarks=benchmarks, **more)
        self.confirmed = curation_jobs.join(launch, files, folder, chosen, self.scanned, ranges, **more)
        self.dropped = [np.fromfile(each["drops"]["path"], "<u4").tolist() for each in self.confirmed]
        self.exact, self.near = (sum(each[kind] for each in self.confirmed) for kind in ("exact", "near"))


def scrambled_prose(chance, text, count):
    return [" ".join(chance.choices(text.split(), k=60)) for _ in range(count)]
