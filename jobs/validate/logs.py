"""Judge a saved output without being told which tool wrote it."""

import json
from dataclasses import asdict
from typing import Any

from jobs.validate import dcgm, nccl
from jobs.validate.text import BY_SEVERITY

MAX_BYTES = 64 * 2**20


def read_log(content: bytes) -> dict[str, Any]:
    """`tool`, `verdict`, `reason`, and the fields of the tool's own result."""
    if len(content) > MAX_BYTES:
        return _unreadable(f"the file is larger than {MAX_BYTES // 2**20} MiB")
    text = content.decode(json.detect_encoding(content), errors="replace")
    if "\0" in text:
        return _unreadable("the file is binary")
    if not text.strip():
        return _unreadable("the file is empty")
    results = []
    if dcgm.recognises(text):
        results.append({"tool": "dcgm", **asdict(dcgm.read(text))})
    if nccl.recognises(text):
        results.append({"tool": "nccl", **asdict(nccl.read(text))})
    if not results:
        return _unreadable("the file holds no result of dcgmi diag or all_reduce_perf")
    # A job may run both tools, and one tool's output may mention the other.
    results = [
        result for result in results if result.get("tables") or result.get("largest_size_bytes")
    ] or results
    return max(results, key=lambda result: BY_SEVERITY.index(result["verdict"]))


def _unreadable(reason: str) -> dict[str, Any]:
    """Has the fields of both tools, so that a script finds those it expects."""
    return {"tool": None, **asdict(dcgm.DcgmResult("error")), **asdict(nccl.NcclResult("error", reason))}
