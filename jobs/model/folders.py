"""Output folders: written under a hidden name, then renamed, so that a partial one never looks finished."""

import glob
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jobs.contract.model import MANIFEST, Exported, ExportJob, FileSum, Manifest
from jobs.contract.placement import ensure_newest


@contextmanager
def folder_aside(path: Path) -> Iterator[Path]:
    """A folder that takes the place of `path` if the block ends well, and is removed otherwise."""
    ensure_newest()
    for left_by_a_kill in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    aside.mkdir(parents=True)
    try:
        yield aside
        for name in file_names(aside):
            with (aside / name).open("rb") as file:
                os.fsync(file.fileno())
        ensure_newest()
        if path.exists():
            shutil.rmtree(path)
        aside.rename(path)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def file_names(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def link_files(source: Path, names: list[str], target: Path) -> None:
    """Hard links cost no space and, unlike symbolic ones, survive being moved or mounted elsewhere."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source / name, target / name)
        except OSError:
            shutil.copyfile(source / name, target / name)


def checksum(path: Path) -> FileSum:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 23):
            digest.update(block)
        return FileSum(size=file.tell(), sha256=digest.hexdigest())


def export_with(job: ExportJob, write: Callable[[Path], str]) -> Exported:
    """Publish what `write` puts into a folder, with its manifest. `write` returns how it checked that."""
    with folder_aside(Path(job.output)) as folder:
        checked = write(folder)
        files = {name: checksum(folder / name) for name in file_names(folder)}
        (folder / MANIFEST).write_bytes(Manifest(model=job.name, step=job.model.step, files=files).encode())
    return Exported(path=job.output, files=files, checked=checked)
