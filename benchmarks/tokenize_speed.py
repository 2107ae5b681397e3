"""From .jsonl.zst to .bin and .idx, as whole processes on the same cores: ours, tokenizers and gigatoken."""

import argparse
import filecmp
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.distinct_text import gather, write_shard

_ROUNDS = 3
_ROUND = ["ours", "gigatoken"] * 2 + ["tokenizers"] + ["ours", "gigatoken"] * 2
"""A shared machine's speed drifts within minutes, so the short runs stand on both sides of the long one."""


class _Cost(NamedTuple):
    seconds: float
    cpu: float
    memory: float
    """Peak resident MB."""


def _prepare(folder: Path, text: list[Path], megabytes: int) -> None:
    from huggingface_hub import hf_hub_download

    folder.mkdir(parents=True, exist_ok=True)
    definition = Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_bytes()
    (folder / "tokenizer.json").write_bytes(definition)
    documents = gather([*text, Path(sysconfig.get_path("purelib"))], megabytes)
    for copies in (1, 10):
        write_shard(folder / f"{megabytes * copies}MB.jsonl.zst", documents, copies)


def _measure(program: str, shard: Path, output: Path) -> _Cost:
    tokenizer, prefix = shard.with_name("tokenizer.json"), output / program
    arguments = ["benchmarks.tokenize_peers", program, shard, tokenizer, prefix]
    if program == "ours":
        arguments = ["jobs.corpus.tokenize", shard, "--tokenizer", tokenizer, "--output-prefix", prefix]
    prefix.with_suffix(".bin").unlink(missing_ok=True)
    os.sync()
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{program} failed.")
    cost = _Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
    print(f"{program} on {shard.name}: {cost.seconds:.2f} s, {cost.cpu:.1f} s of CPU", file=sys.stderr)
    return cost


def _compare_speed(shard: Path, output: Path, megabytes: int) -> None:
    runs: dict[str, list[_Cost]] = {"ours": [], "gigatoken": [], "tokenizers": []}
    for program in _ROUND * _ROUNDS:
        runs[program].append(_measure(program, shard, output))
    costs = {
        program: _Cost(*map(statistics.median, zip(*each, strict=True))) for program, each in runs.items()
    }
    print(f"{'':12}{'seconds':>9}{'/ ours':>8}{'CPU s':>8}{'/ ours':>8}{'MB/s':>8}{'peak MB':>9}  files")
    for program, cost in costs.items():
        pairs = [(output / f"{program}.{end}", output / f"tokenizers.{end}") for end in ("bin", "idx")]
        same = all(filecmp.cmp(*pair, shallow=False) for pair in pairs)
        print(
            f"{program:12}{cost.seconds:9.2f}{cost.seconds / costs['ours'].seconds:8.2f}"
            f"{cost.cpu:8.1f}{cost.cpu / costs['ours'].cpu:8.2f}"
            f"{megabytes / cost.seconds:8.1f}{cost.memory:9.0f}"
            f"  {'the same as' if same else 'DIFFER from'} tokenizers'"
        )
        if program == "ours" and not same:
            raise SystemExit(1)


def _compare_memory(small: Path, large: Path, output: Path) -> None:
    little, much = (_measure("ours", shard, output).memory for shard in (small, large))
    print(
        f"Peak memory: {little:.0f} MB, and {much:.0f} MB at ten times the input ({much / little - 1:+.0%})."
    )


def _show_serial_steps(shard: Path, output: Path) -> None:
    """With the threads of a large node. The main one reads, and others decompress and write."""
    arguments = [shard, "--tokenizer", shard.with_name("tokenizer.json"), "--output-prefix", output / "ours"]
    many_cores = (
        "import os, runpy; os.sched_getaffinity = lambda _: range(16); runpy.run_module(%r, {}, '__main__')"
    )
    process = psutil.Popen(
        [sys.executable, "-c", many_cores % "jobs.corpus.tokenize", *arguments], stdout=subprocess.DEVNULL
    )
    seconds: dict[int, float] = {}
    while process.poll() is None:
        with suppress(psutil.Error):
            seconds |= {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit("ours failed.")
    total, main = sum(seconds.values()), seconds.pop(process.pid)
    print(
        f"Of {total:.0f} s of CPU: {main / total:.1%} in the main thread, "
        f"and {max(seconds.values()) / total:.1%} in the next busiest."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, nargs="*", default=[], help="Folders to take before site-packages."
    )
    parser.add_argument("--megabytes", type=int, default=420, help="How much distinct text to gather.")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="A folder that keeps the shards for the next run.")
    parser.add_argument("--only", choices=["speed", "memory", "serial"])
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        small, large = (folder / f"{options.megabytes * copies}MB.jsonl.zst" for copies in (1, 10))
        if not large.exists():
            # In another process, since a child's peak memory starts at its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(_prepare, folder, options.text, options.megabytes).result()
        if options.only in (None, "speed"):
            _compare_speed(small, Path(scratch), options.megabytes)
        if options.only in (None, "memory"):
            _compare_memory(small, large, Path(scratch))
        if options.only in (None, "serial"):
            _show_serial_steps(large, Path(scratch))


if __name__ == "__main__":
    main()
