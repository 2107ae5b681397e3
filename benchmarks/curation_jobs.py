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
        settings=settings,
        **{"reading": ReadingSettings()} | more,
    )
    return launch("scan", request, len(files))


def join(
    launch: Launch,
    files: list[Path],
    folder: Path,
    settings: CurateSettings,
    scanned: list[Any],
    ranges: int = 0,
    **more: Any,
) -> list[Any]:
    """With `ranges`, there is a match job however few keys there are."""
    keys = sum(each["keys"] for each in scanned)
    match = contract.MatchRequest(
        scans=[contract.ScanFolder(folder=str(folder / "signatures"), shards=len(files))],
        ranges=ranges or -(-keys // contract.KEYS_A_RANGE),
        is_small=not ranges and contract.is_small_join(keys, len(files)),
        folder=str(folder / "matches"),
    )
    if not match.is_small:
        launch("match", match, match.ranges)
    request = contract.ConfirmRequest(
        shards=_shards(files),
        documents={number: each["documents"] for number, each in enumerate(scanned)},
        match=match,
        folder=str(folder / "drops"),
        settings=settings,
        **{"reading": ReadingSettings()} | more,
    )
    return launch("confirm", request, len(files))


def _shards(files: list[Path]) -> dict[int, list[Input]]:
    return {number: [Input(path=str(path), label=path.name)] for number, path in enumerate(files)}
