"""What the index of documents and the files' hashes cost the tokenize job, and what redaction costs it.

python -m benchmarks.origins_cost SHARD [--rounds 5]
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import curation_jobs
from benchmarks.curation import Processes
from jobs.contract.curate_settings import CurateSettings
from jobs.contract.data import GPT2, ReadingSettings
from jobs.contract.shards import (
    Input,
    Rewriting,
    ShardRequest,
    StoredTokenizer,
    TokenizeRequest,
    TokenizerRequest,
)


def _cpu_seconds(module: str, settings: Path) -> tuple[float, bytes]:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    record = subprocess.check_output([sys.executable, "-m", module, "--settings", settings])
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, record


def _arms(folder: Path, shard: Path) -> dict[str, ShardRequest]:
    inputs, jobs, settings = (
        [Input(path=str(shard), label=shard.name)],
        Processes(folder, 1),
        CurateSettings(dedup="none", redact=True),
    )
    [confirmed] = curation_jobs.join(
        jobs, [shard], folder, settings, curation_jobs.scan(jobs, [shard], folder, settings)
    )
    common = {"inputs": inputs, "prefix": f"{folder}/tokens"}
    redacting = {"drops": confirmed["drops"], "rewriting": Rewriting(redact=settings.redact)}
    return {
        "without an index": ShardRequest(**common),
        "with it": ShardRequest(**common, sources=inputs),
        "also redacting": ShardRequest(**common, sources=inputs, **redacting),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shard", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (settings := Path(scratch, "settings.json")).write_text(
            TokenizerRequest(folder=f"{scratch}/gpt2", hub_id=GPT2).model_dump_json()
        )
        tokenizer = StoredTokenizer.model_validate_json(_cpu_seconds("jobs.data.vocabulary", settings)[1])
        arms = _arms(Path(scratch), options.shard)
        seconds: dict[str, list[float]] = {name: [] for name in arms}
        for name in [*arms] * options.rounds:
            request = TokenizeRequest(shards={0: arms[name]}, tokenizer=tokenizer, reading=ReadingSettings())
            settings.write_text(request.model_dump_json())
            seconds[name].append(_cpu_seconds("jobs.data.tokenize", settings)[0])
    medians = {name: statistics.median(own) for name, own in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s of CPU, {median / medians['without an index']:.3f} times")


if __name__ == "__main__":
    main()
