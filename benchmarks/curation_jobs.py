"""The curate stage's jobs for one corpus, which the benchmark runs as processes and tests call."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from jobs.contract import curation as contract
from jobs.contract.curate_settings import CurateSettings
from jobs.contract.data import ReadingSettings
from jobs.contract.shards import Input

Launch = Callable[[str, BaseModel, int], list[dict[str, Any]]]
"""Runs an array job of so many elements, by its module in `jobs.data.curation`, and gives their records."""


def scan(launch: Launch, files: list[Path], folder: Path, settings: CurateSettings, **more: Any) -> list[Any]:
    request = contract.ScanRequest(
        shards=_shards(files),
        folder=str(folder / "signatures"),
        reading=ReadingSettings(),
        settings=settings,
        **more,
    )
    return launch("scan", request, len(files))


def join(
    launch: Launch,
    files: list[Path],
    folder: Path,
    settings: CurateSettings,
    scanned: list[Any],
    ranges: int = 0,
) -> list[Any]:
    match = contract.MatchRequest(
        scans=[contract.ScanFolder(folder=str(folder / "signatures"), shards=len(files))],
        ranges=ranges or -(-sum(each["keys"] for each in scanned) // contract.KEYS_A_RANGE),
        folder=str(folder / "matches"),
    )
    launch("match", match, match.ranges)
    request = contract.ConfirmRequest(
        shards=_shards(files),
        documents={number: each["documents"] for number, each in enumerate(scanned)},
        match=match,
        folder=str(folder / "drops"),
        reading=ReadingSettings(),
        settings=settings,
    )
    return launch("confirm", request, len(files))


def _shards(files: list[Path]) -> dict[int, list[Input]]:
    return {number: [Input(path=str(path), label=path.name)] for number, path in enumerate(files)}
