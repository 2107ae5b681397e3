"""The files of a model's folder, and the manifest that an export gets."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from jobs.contract.atomic import output_folder
from jobs.contract.model import MANIFEST, Exported, ExportJob, FileSum, Manifest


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
    with output_folder(Path(job.output)) as folder:
        checked = write(folder)
        files = {name: checksum(folder / name) for name in file_names(folder)}
        manifest = Manifest(model=job.name, step=job.model.step, files=files).encode()
        (folder / MANIFEST).write_bytes(manifest)
    return Exported(
        path=job.output, files=files, checked=checked, manifest_size=len(manifest), layout=job.model.layout
    )
