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
from pathlib import Path

from benchmarks.distinct_text import gather, write_shard

_REPEATS = 3


def _prepare(folder: Path, text: list[Path], megabytes: int) -> None:
    from huggingface_hub import hf_hub_download

    folder.mkdir(parents=True, exist_ok=True)
    definition = Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_bytes()
    (folder / "tokenizer.json").write_bytes(definition)
    documents = gather([*text, Path(sysconfig.get_path("purelib"))], megabytes)
    for copies in (1, 10):
        write_shard(folder / f"{megabytes * copies}MB.jsonl.zst", documents, copies)


def _measure(program: str, shard: Path, output: Path) -> tuple[float, float]:
    """Seconds, and peak resident memory in MB."""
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
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def _compare_speed(shard: Path, output: Path, megabytes: int) -> None:
    runs: dict[str, list[tuple[float, float]]] = {"ours": [], "gigatoken": [], "tokenizers": []}
    for program in ["ours", "gigatoken"] * _REPEATS + ["tokenizers"]:
        runs[program].append(_measure(program, shard, output))
    ours = statistics.median(seconds for seconds, _ in runs["ours"])
    print(f"{'':12}{'seconds':>9}{'MB/s':>8}{'peak MB':>9}{'time / ours':>13}  files")
    for program, measured in runs.items():
        seconds, memory = statistics.median(s for s, _ in measured), max(m for _, m in measured)
        pairs = [(output / f"{program}.{end}", output / f"tokenizers.{end}") for end in ("bin", "idx")]
        same = all(filecmp.cmp(*pair, shallow=False) for pair in pairs)
        figures = f"{seconds:9.2f}{megabytes / seconds:8.1f}{memory:9.0f}{seconds / ours:13.2f}"
        print(f"{program:12}{figures}  {'the same as' if same else 'DIFFER from'} tokenizers'", flush=True)
        if program == "ours" and not same:
            raise SystemExit(1)


def _compare_memory(small: Path, large: Path, output: Path) -> None:
    (_, little), (seconds, much) = (_measure("ours", shard, output) for shard in (small, large))
    print(f"Peak memory: {little:.0f} MB, and {much:.0f} MB at ten times the input ", end="")
    print(f"({much / little - 1:+.0%}), which took {seconds:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, nargs="*", default=[], help="Folders to take before site-packages."
    )
    parser.add_argument("--megabytes", type=int, default=420, help="How much distinct text to gather.")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="A folder that keeps the shards for the next run.")
    parser.add_argument("--only", choices=["speed", "memory"])
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        small, large = (folder / f"{options.megabytes * copies}MB.jsonl.zst" for copies in (1, 10))
        if not large.exists():
            # In another process, since a child's peak memory starts at its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(_prepare, folder, options.text, options.megabytes).result()
        if options.only != "memory":
            _compare_speed(small, Path(scratch), options.megabytes)
        if options.only != "speed":
            _compare_memory(small, large, Path(scratch))


if __name__ == "__main__":
    main()
