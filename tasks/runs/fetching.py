"""Copying a model from the cluster, a block at a time, so that a copy that broke off goes on where it was."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

from blocks.cluster import Files
from blocks.connecting import reconnecting
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.model import MANIFEST, ConvertedModel, Exported, Manifest
from jobs.contract.records import R
from tasks.reporting.state import RunState, StageState
from tasks.runtime.ledger import read_whole

BLOCK = 64 << 20
_CHUNK = 4 << 20
_TRIES = 3


def models_of(files: Files, run_dir: str, kind: str) -> list[tuple[int, ConvertedModel | Exported]]:
    """Each with its step. With no `kind`, they are the Hugging Face folders."""
    if not kind:
        return [(each.step, each) for each in _records(files, f"{run_dir}/convert", "", ConvertedModel)]
    exports = _records(files, f"{run_dir}/export", f"{kind}-", Exported)
    manifests = read_whole(files, [f"{each.path}/{MANIFEST}" for each in exports], Manifest)
    return [
        (manifests[path].step, each) for each in exports if (path := f"{each.path}/{MANIFEST}") in manifests
    ]


def find_model(
    files: Files, state: RunState, kind: str, step: int | None
) -> tuple[int, ConvertedModel | Exported]:
    """The run's own, or that of a step, with its step."""
    found = models_of(files, state.run_dir, kind)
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
    files: Files,
    model: ConvertedModel | Exported,
    folder: Path,
    progress: Callable[[int, int], None],
    replaceable: Sequence[ConvertedModel | Exported] = (),
) -> None:
    """Each file takes its name once it has the hashes that the cluster computes, and that its record has.

    A file that is there already is replaced only if the cluster has it too, in one of `replaceable`.
    """
    expected = model.sizes()
    found = files.stat_many(list(expected))
    if damaged := [
        path for path, size in expected.items() if path not in found or size not in (None, found[path].size)
    ]:
        raise Mistake(f"{damaged[0]} is missing or damaged.", Cause.DAMAGED_OUTPUT)
    sizes = {path.removeprefix(f"{model.path}/"): info.size for path, info in found.items()}
    _require_free(files, model, folder, sizes, replaceable)
    total, done = sum(sizes.values()), 0

    def tell(before: int, size: int) -> None:
        progress(before + size, total)

    # Those without a recorded sum last, so that a model which turns out damaged leaves none of them behind.
    for name, size in sorted(sizes.items(), key=lambda item: item[0] not in _recorded(model)):
        _fetch_file(
            files,
            f"{model.path}/{name}",
            size,
            folder / name,
            _recorded(model).get(name),
            partial(tell, done),
        )
        done += size


def _recorded(model: ConvertedModel | Exported) -> dict[str, str]:
    """The SHA-256 of each file that has one."""
    return (
        {name: each.sha256 for name, each in model.files.items()}
        if isinstance(model, Exported)
        else model.sha256
    )


def _require_free(
    files: Files,
    model: ConvertedModel | Exported,
    folder: Path,
    names: Collection[str],
    replaceable: Sequence[ConvertedModel | Exported],
) -> None:
    if others := [
        path for path in folder.glob("*.safetensors*") if path.name.removesuffix(".part") not in names
    ]:
        raise Mistake(
            f"{others[0]} is another model's, and could be loaded in this one's place. Choose --to."
        )
    for name in names:
        target = folder / name
        if not target.resolve().is_relative_to(folder.resolve()):
            raise Mistake(f"The record of {model.path} names {name!r}, which lies outside it.")
        if target.exists() and not any(_holds(files, each, name, target) for each in (model, *replaceable)):
            raise Mistake(
                f"{target} is none of this run's files, so nothing was written. Move it, or choose --to."
            )


def _holds(files: Files, model: ConvertedModel | Exported, name: str, copy: Path) -> bool:
    stored = files.stat(path := f"{model.path}/{name}")
    if not (stored and copy.is_file() and stored.size == copy.stat().st_size):
        return False
    with copy.open("rb") as file:
        own = hashlib.file_digest(file, "sha256").hexdigest()
    return own == (_recorded(model).get(name) or files.sha256(path, 0, stored.size))


def _fetch_file(
    files: Files, source: str, size: int, target: Path, sha256: str | None, progress: Callable[[int], None]
) -> None:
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
    if sha256 not in (None, whole.hexdigest()):
        raise Mistake(f"{source} isn't as it was written.", Cause.DAMAGED_OUTPUT)
    unfinished.replace(target)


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
