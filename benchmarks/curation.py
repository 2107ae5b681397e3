"""Deduplication and filters beside datatrove, as whole processes on the same cores."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from benchmarks import curation_inputs, curation_jobs
from jobs.contract.curate_settings import CurateSettings
from jobs.data.curation.filters.language import model_file

_PARTS = ("dedup", "gopher", "fineweb", "accuracy", "scale", "join")
_PEER = Path(__file__).with_name("curation_peer.py")


class Processes:
    """Runs each array element as a process with one core, and keeps what each kind of job cost."""

    def __init__(self, folder: Path, cores: int) -> None:
        self._folder, self._cores = Path(tempfile.mkdtemp(dir=folder)), cores
        self.seconds: dict[str, float] = {}
        self.memory: dict[str, float] = {}
        """Peak resident MB."""

    def __call__(self, module: str, request: BaseModel, count: int) -> list[dict[str, Any]]:
        (settings := self._folder / f"{module}.json").write_text(request.model_dump_json())
        began, cores = time.perf_counter(), max(1, self._cores // max(1, count))
        with ThreadPoolExecutor(self._cores) as pool:
            records = list(pool.map(partial(self._element, module, settings, cores), range(count)))
        self.seconds[module] = time.perf_counter() - began
        return records

    def _element(self, module: str, settings: Path, cores: int, element: int) -> dict[str, Any]:
        argv = [sys.executable, "-m", f"jobs.data.curation.{module}", "--settings", str(settings)]
        variables = os.environ | {"PF_ELEMENT": str(element), "PF_CPUS": str(cores)}
        process = subprocess.Popen(argv, env=variables, stdout=subprocess.PIPE)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{module} failed.")
        self.memory[module] = max(self.memory.get(module, 0), usage.ru_maxrss * 1024 / 1e6)
        return json.loads(output)

    def __str__(self) -> str:
        return ", ".join(
            f"{name} {self.seconds[name]:.1f} s and {size:.0f} MB" for name, size in self.memory.items()
        )


class Bench:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self._folder, self._options, self._cores = folder, options, options.cores
        self._text = [*options.text, Path(sysconfig.get_path("purelib"))]

    def dedup(self) -> None:
        files = self._prepare(curation_inputs.write_text, self._text, self._options.megabytes, self._cores)
        dropped, output = self._beside_datatrove("dedup", files, CurateSettings())
        theirs = {
            (int(p.stem), n) for p in output.glob("drops/*.remove") for n in np.fromfile(p, "<u4").tolist()
        }
        print(f"  We drop {len(dropped):,} documents, and datatrove {len(theirs):,}.")

    def gopher(self) -> None:
        files = self._prepare(
            curation_inputs.write_text, self._text, self._options.megabytes // 4, self._cores
        )
        self._compare_decisions("gopher", files, CurateSettings(dedup="none", filters=["gopher"]))

    def fineweb(self) -> None:
        files = self._prepare(curation_inputs.write_pages, self._options.html, self._cores)
        settings = CurateSettings(filters="language:en,gopher,fineweb", redact="email,ip")
        self._compare_decisions("fineweb", files, settings)

    def _compare_decisions(self, work: str, files: list[Path], settings: CurateSettings) -> None:
        dropped, output = self._beside_datatrove(work, files, settings)
        kept = {
            (int(p.stem), int(n.rpartition("/")[2]))
            for p in output.glob("*.kept")
            for n in p.read_text().split()
        }
        total = curation_inputs.count_documents(files)
        print(f"  Of {total:,} documents we keep {total - len(dropped):,}, and datatrove {len(kept):,}.")
        print(f"  The decision is the same for {len(kept ^ dropped) / total:.1%}.")

    def accuracy(self) -> None:
        for low, high in ((0.9, 0.92), (0.4, 0.5)):
            files = self._prepare(curation_inputs.write_pairs, low, high, 20_000)
            print(f"Similarity {low} to {high}: {len(self._ours(files)[0]):,} of 20,000 pairs lose a member.")

    def scale(self) -> None:
        settings = CurateSettings(filters="language:en,gopher_repetition", redact=True)
        for copies in (1, 10):
            files = self._prepare(curation_inputs.write_text, self._text, self._options.megabytes, 1, copies)
            print(f"One shard of {copies * self._options.megabytes:,} MB: {self._ours(files, settings)[1]}.")

    def join(self) -> None:
        for count in (2_000_000, 20_000_000):
            jobs, folder = Processes(self._folder, self._cores), self._new_folder()
            scanned = self._prepare(curation_inputs.write_signatures, count, folder=folder / "signatures")
            files = [Path(os.devnull)] * len(scanned)
            confirmed = curation_jobs.join(jobs, files, folder, CurateSettings(), scanned)
            found, planted = sum(c["dropped"] for c in confirmed), sum(s["planted"] for s in scanned)
            print(f"{count:,} signatures: {jobs}. {found:,} dropped, of {planted:,} planted.")

    def _beside_datatrove(
        self, work: str, files: list[Path], settings: CurateSettings
    ) -> tuple[set[tuple[int, int]], Path]:
        """A shared machine's speed drifts, so ours runs twice before and twice after."""
        runs, output = [self._ours(files, settings) for _ in range(2)], self._new_folder()
        began, argv = (
            time.perf_counter(),
            [self._options.peer, _PEER, work, files[0].parent, output, str(self._cores), model_file()],
        )
        subprocess.run(argv, check=True, stderr=subprocess.DEVNULL)
        theirs = time.perf_counter() - began
        runs += [self._ours(files, settings) for _ in range(2)]
        ours = statistics.median(sum(jobs.seconds.values()) for _, jobs in runs)
        print(
            f"{work}: {ours:.2f} s against datatrove's {theirs:.0f} s, {theirs / ours:.0f} times.",
            runs[-1][1],
        )
        return runs[0][0], output

    def _ours(
        self, files: list[Path], settings: CurateSettings | None = None
    ) -> tuple[set[tuple[int, int]], Processes]:
        """The shard and the number of each document that is dropped."""
        jobs, folder, settings = (
            Processes(self._folder, self._cores),
            self._new_folder(),
            settings or CurateSettings(),
        )
        confirmed = curation_jobs.join(
            jobs, files, folder, settings, curation_jobs.scan(jobs, files, folder, settings)
        )
        lists = [np.fromfile(each["drops"]["path"], "<u4").tolist() for each in confirmed]
        return {(shard, number) for shard, numbers in enumerate(lists) for number in numbers}, jobs

    def _prepare(self, write: Callable[..., Any], *arguments: Any, folder: Path | None = None) -> Any:
        # In another process, since a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1) as pool:
            written = pool.submit(write, folder or self._new_folder(), *arguments).result()
        os.sync()
        return written

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=sys.executable, help="A Python that has datatrove.")
    parser.add_argument(
        "--text", type=Path, nargs="*", default=[], help="Folders to take before site-packages."
    )
    parser.add_argument(
        "--html", type=Path, nargs="*", default=[], help="Folders of pages for FineWeb's chain."
    )
    parser.add_argument("--megabytes", type=int, default=240, help="The filters get a quarter of it.")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--only", choices=_PARTS, nargs="+", default=_PARTS)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    for part in options.only:
        with tempfile.TemporaryDirectory() as folder:
            getattr(Bench(Path(folder), options), part)()


if __name__ == "__main__":
    main()
