"""Read the output of nccl-tests' `all_reduce_perf`, as text or JSON. The torch probe prints the same text."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from jobs.validate.text import BY_SEVERITY, LogVerdict, json_objects, labelled_lines, last_line, shorten

_LONGEST_LINE = 2000
_ROW = re.compile(r"(?<!\S)(\d+)\s+\d+\s+(?:u?int\d*|b?float\d*|half|double|u?char|f(?:p)?8\w+)(?=\s)")
_NUMBER = re.compile(r"-?(?:\d+\.?\d*(?:e[+-]?\d+)?|inf|nan)|N/A")
_RANK = re.compile(r"Rank\s+(\d+)\s+(?:Group\s+\d+\s+)?(?:Pid\s+\d+\s+)?on\s+(\S+)\s+device")
_RANK_MARK = re.compile(r"\[\d+(,\d+)?\](<std\w+>:?)?")
_NCCL_SOURCE = r":\d+:\d+ \[\d+\] "
_NETWORK = re.compile(rf"(?<![\w.-])([\w.-]+){_NCCL_SOURCE}NCCL INFO Using network (\S.*)")
_OUT_OF_BOUNDS = re.compile(r"Out of bounds values\s*:\s*(\d+)\s+(OK|FAILED)")
_FAILURE = re.compile(
    r"Test (?:\w+ )?failure|Test timeout|Invalid number of GPUs|^# error: \S|\*\*\* .* CANCELLED .*\*\*\*"
)
_CHECK_COLUMNS = ("#wrong", "error", "res")
_PLAIN_COLUMNS = ["time", "algbw", "busbw", "#wrong"] * 2


@dataclass(frozen=True)
class NcclResult:
    verdict: LogVerdict
    reason: str = ""
    ranks: int | None = None
    largest_size_bytes: int | None = None
    busbw_at_largest: float | None = None
    """Out of place, in GB/s."""
    wrong: int | None = None
    """None where values weren't checked."""
    hosts: dict[str, int] = field(default_factory=dict)
    """How many ranks ran on each."""
    networks: dict[str, str] = field(default_factory=dict)
    """What NCCL said it used, by host."""


@dataclass(frozen=True)
class _Row:
    size: int
    algbw: float
    busbw: float
    wrong: int | None


@dataclass
class _Run:
    """What one run of the tool printed."""

    rows: list[_Row] = field(default_factory=list)
    hosts: dict[int, str] = field(default_factory=dict)
    networks: dict[str, str] = field(default_factory=dict)
    out_of_bounds: int | None = None
    concluded: bool = False
    too_slow: bool = False
    failure: str = ""
    warning: str = ""
    unread_size: int = -1
    """The largest size whose row couldn't be read."""


def recognises(text: str) -> bool:
    return any(mark in text for mark in ("busbw", "bus_bw", "nThread", "Out of bounds values", "NCCL "))


def read(text: str) -> NcclResult:
    """Judge the output. Of several runs in one file, the worst counts."""
    lines = [line for _, line in labelled_lines(text)]
    runs = _json_runs("\n".join(lines)) or [_TextReader(part).run for part in _split_runs(lines)]
    results = [_judge(run, last_line(text)) for run in runs]
    return max(reversed(results), key=lambda result: (BY_SEVERITY.index(result.verdict), result.wrong or 0))


def _split_runs(lines: list[str]) -> list[list[str]]:
    starts = [number for number, line in enumerate(lines) if "nThread" in line and "minBytes" in line]
    if not starts or not any("Out of bounds" in line for line in lines[: starts[0]]):
        starts = starts[1:]
    return [lines[start:end] for start, end in zip([0, *starts], [*starts, len(lines)], strict=True)]


class _TextReader:
    def __init__(self, lines: list[str]) -> None:
        self.run = _Run()
        self._header: list[str] = []
        self._open_row: tuple[int, list[str]] | None = None
        for line in lines:
            self._read_remark(line[:_LONGEST_LINE])
            self._read_numbers(line[:_LONGEST_LINE])
        self._abandon_row()

    def _read_remark(self, line: str) -> None:
        run = self.run
        if "algbw" in line and "busbw" in line:
            self._header = line.split()
        elif rank := _RANK.search(line):
            run.hosts[int(rank[1])] = rank[2]
        elif "Using network" in line and (network := _NETWORK.search(line)):
            run.networks[network[1]] = network[2].strip()
        elif footer := _OUT_OF_BOUNDS.search(line):
            run.out_of_bounds = (run.out_of_bounds or 0) + max(int(footer[1]), footer[2] == "FAILED")
        elif re.search(r"Avg bus bandwidth\s*:\s*\S", line):
            run.concluded, run.too_slow = True, "FAILED" in line
        elif "NCCL WARN" in line:
            run.warning = run.warning or shorten(line[line.index("NCCL WARN") :])
        elif _FAILURE.search(line):
            run.failure = run.failure or shorten(line)

    def _read_numbers(self, line: str) -> None:
        """A row is printed in pieces, so NCCL's own lines and a launcher's marks can land in the middle."""
        if "NCCL" not in line:
            line = _RANK_MARK.sub(" ", line)
        if start := _ROW.search(line):
            self._abandon_row()
            words = self._before_nccl(line[start.end() :]).split()
            self._open_row = int(start[1]), [word for word in words if _NUMBER.fullmatch(word)]
        elif self._open_row and (words := self._before_nccl(line).split()) and _NUMBER.fullmatch(words[0]):
            self._open_row[1].extend(word for word in words if _NUMBER.fullmatch(word))
        else:
            return
        if row := self._parse_row(*self._open_row):
            self.run.rows.append(row)
            self._open_row = None

    def _before_nccl(self, line: str) -> str:
        source = re.search(_NCCL_SOURCE, line)
        if not source:
            return line
        # No space need stand between the row's last number and the host's name.
        line = line[: source.start()]
        host = max((host for host in self.run.hosts.values() if line.endswith(host)), key=len, default="")
        return line.removesuffix(host) if host else re.sub(r"(N/A)?[A-Za-z][\w.-]*$", r"\1", line)

    def _abandon_row(self) -> None:
        if self._open_row:
            self.run.unread_size = max(self.run.unread_size, self._open_row[0])
            self._open_row = None

    def _parse_row(self, size: int, numbers: list[str]) -> _Row | None:
        if "algbw" in self._header:
            columns, has_root = self._header[self._header.index("algbw") - 1 :], "root" in self._header
        else:
            has_root = numbers[:1] == ["-1"]
            columns = [name if has_root else name.replace("#wrong", "error") for name in _PLAIN_COLUMNS]
        cells = list(zip(columns, numbers[has_root:], strict=False))
        checks = [(name, value) for name, value in cells if name in _CHECK_COLUMNS]
        first = dict(reversed(cells))
        if (
            len(checks) < sum(name in _CHECK_COLUMNS for name in columns)
            or first.get("busbw", "N/A") == "N/A"
        ):
            return None
        # The old `error` column holds rounding error, and only the footer says whether it was too much.
        counts = [_count(value) if name == "#wrong" else 0 for name, value in checks if value != "N/A"]
        algbw = 0.0 if first["algbw"] == "N/A" else float(first["algbw"])
        return _Row(size, algbw, float(first["busbw"]), sum(counts) if counts else None)


def _count(value: Any) -> int:
    number = float(value)
    return abs(round(number)) if math.isfinite(number) else 1


def _json_runs(text: str) -> list[_Run]:
    runs = []
    for document in json_objects(text):
        if "results" in document and "config" in document:
            try:
                runs.append(_json_run(document))
            except (AttributeError, KeyError, TypeError, ValueError):
                runs.append(_Run(failure="its JSON has a form that isn't known"))
    return runs


def _json_run(document: dict[str, Any]) -> _Run:
    run = _Run(concluded="average_bus_bandwidth" in document)
    run.hosts = {int(gpu["rank"]): str(gpu["hostname"]) for gpu in document["config"].get("devices", [])}
    for result in document["results"]:
        halves = [half for half in (result.get("out_of_place"), result.get("in_place")) if half]
        counts = [_count(half["nwrong"]) for half in halves if half.get("nwrong") is not None]
        if halves:
            speeds = float(halves[0]["alg_bw"]), float(halves[0]["bus_bw"])
            run.rows.append(_Row(int(result["size"]), *speeds, sum(counts) if counts else None))
    if "out_of_bounds" in document:
        run.out_of_bounds = int(document["out_of_bounds"]["count"])
    run.too_slow = document.get("average_bus_bandwidth", {}).get("okay") == "false"
    run.failure = shorten(" ".join(filter(None, document.get("errors", []))))
    return run


def _judge(run: _Run, last_words: str) -> NcclResult:
    largest = max(reversed(run.rows), key=lambda row: row.size, default=None)
    counts = [row.wrong for row in run.rows if row.wrong is not None]
    wrong = sum(counts) or run.out_of_bounds or (0 if counts else None)
    ranks = max(run.hosts) + 1 if run.hosts else None
    verdict, reason = _verdict(run, largest, ranks, wrong, last_words)
    hosts = list(run.hosts.values())
    return NcclResult(
        verdict,
        reason,
        ranks,
        largest.size if largest else None,
        largest.busbw if largest and math.isfinite(largest.busbw) else None,
        wrong,
        {host: hosts.count(host) for host in dict.fromkeys(hosts)},
        run.networks,
    )


def _verdict(
    run: _Run, largest: _Row | None, ranks: int | None, wrong: int | None, last_words: str
) -> tuple[LogVerdict, str]:
    finished = run.concluded and run.out_of_bounds is not None
    if finished and wrong:
        return "fail", f"{wrong} wrong values"
    if finished and run.too_slow:
        return "fail", "the average bandwidth is under the minimum that the tool was given"
    if run.failure:
        return "error", f"{run.failure} ({run.warning})" if run.warning else run.failure
    if not finished:
        return "error", f"it didn't finish: {run.warning or last_words or 'no output'}"
    if largest is None or run.unread_size > largest.size or not math.isfinite(largest.busbw):
        return "error", "the result for the largest size can't be read"
    if ranks == 1 or (largest.busbw == 0 and (ranks is None or largest.algbw > 0.01)):
        return "error", "each process ran alone, so no link was tested (is nccl-tests built with MPI=1?)"
    return "pass", ""
