"""Copying a model from the cluster, a block at a time, so that a copy that broke off goes on where it was."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from blocks.cluster import Files
from blocks.connecting import reconnecting
from jobs.contract.errors import Mistake
from jobs.contract.model import MANIFEST, ConvertedModel, Exported, Manifest
from jobs.contract.records import R
from tasks.reporting.state import RunState, StageState
from tasks.runtime.ledger import read_whole

BLOCK = 64 << 20
_CHUNK = 4 << 20
_TRIES = 3


def find_model(
    files: Files, state: RunState, kind: str, step: int | None
) -> tuple[int, ConvertedModel | Exported]:
    """The run's own, or that of a step, with its step. With no `kind`, it is the Hugging Face folder."""
    found: list[tuple[int, ConvertedModel | Exported]]
    if kind:
        exports = _records(files, f"{state.run_dir}/export", f"{kind}-", Exported)
        manifests = read_whole(files, [f"{each.path}/{MANIFEST}" for each in exports], Manifest)
        found = [
            (manifests[path].step, each)
            for each in exports
            if (path := f"{each.path}/{MANIFEST}") in manifests
        ]
    else:
        found = [
            (each.step, each) for each in _records(files, f"{state.run_dir}/convert", "", ConvertedModel)
        ]
    own = state.stages.get("export" if kind else "convert", StageState()).outputs.get(kind or "model_dir")
    if not (wanted := [each for each in found if step in (None, each[0])]):
        name = state.name + (f"@{step}" if step else "")
        what, formats = (f"{kind} export", kind) if kind else ("converted model", "huggingface")
        raise Mistake(
            f"{name} has no {what}. Make it: pretrain-flows export {name} --set export.formats={formats}"
        )
    chosen = max(wanted, key=lambda each: (each[1].path == own, each[0]))
    # `evaluate` and `export` convert an older folder again, and leave the run's own outputs as they were.
    return max([chosen, *(each for each in wanted if each[0] == chosen[0])], key=lambda each: each[1].layout)


def _records(files: Files, top: str, prefix: str, kind: type[R]) -> list[R]:
    """The newest first."""
    listed = files.list(top)
    names = sorted(
        (name for name in listed if name.startswith(prefix)), key=lambda name: -listed[name].modified
    )
    return list(read_whole(files, [f"{top}/{name}/records/0.json" for name in names], kind).values())


def fetch_model(
    files: Files, model: ConvertedModel | Exported, folder: Path, progress: Callable[[int, int], None]
) -> None:
    """Each file takes its name once all its blocks have the hashes that the cluster computes."""
    expected = model.sizes()
    found = files.stat_many(list(expected))
    if damaged := [
        path for path, size in expected.items() if path not in found or size not in (None, found[path].size)
    ]:
        raise Mistake(f"{damaged[0]} is missing or damaged. `pretrain-flows export` makes it again.")
    names = {path.removeprefix(f"{model.path}/") for path in expected}
    if others := [
        path for path in folder.glob("*.safetensors*") if path.name.removesuffix(".part") not in names
    ]:
        raise Mistake(
            f"{others[0]} is another model's, and could be loaded in this one's place. Choose --to."
        )
    total, done = sum(info.size for info in found.values()), 0

    def tell(before: int, size: int) -> None:
        progress(before + size, total)

    for source, info in found.items():
        name = source.removeprefix(f"{model.path}/")
        target = folder / name
        if not target.resolve().is_relative_to(folder.resolve()):
            raise Mistake(f"The record of {model.path} names {name!r}, which lies outside it.")
        whole = _fetch_file(files, source, info.size, target, partial(tell, done))
        if isinstance(model, Exported) and name in model.files and whole != model.files[name].sha256:
            target.unlink()
            raise Mistake(f"{source} isn't as it was exported. Remove it, and export again.")
        done += info.size


def _fetch_file(files: Files, source: str, size: int, target: Path, progress: Callable[[int], None]) -> str:
    """Returns its SHA-256."""
    unfinished, whole = target.with_name(f"{target.name}.part"), hashlib.sha256()
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists() and not unfinished.exists():
        target.rename(unfinished)
    unfinished.touch()
    with unfinished.open("r+b") as copy:
        copy.truncate(min(size, unfinished.stat().st_size))
        for offset in range(0, size, BLOCK):
            whole.update(_fetch_block(files, source, offset, min(BLOCK, size - offset), copy))
            progress(min(size, offset + BLOCK))
    unfinished.replace(target)
    return whole.hexdigest()


def _fetch_block(files: Files, source: str, offset: int, length: int, copy: BinaryIO) -> bytes:
    expected = reconnecting(lambda: files.sha256(source, offset, length))
    for _ in range(_TRIES):
        copy.seek(offset)
        if hashlib.sha256(block := copy.read(length)).hexdigest() == expected:
            return block
        copy.seek(offset)
        for start in range(offset, offset + length, _CHUNK):
            copy.write(
                reconnecting(partial(files.read, source, start, min(_CHUNK, offset + length - start))) or b""
            )
    raise Mistake(f"{source} keeps arriving with another checksum than it has on the cluster.")
