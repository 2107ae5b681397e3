"""The files of a model's folder, and the manifest that an export gets."""

import hashlib
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jobs.contract.atomic import output_folder
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.model import MANIFEST, ConvertedModel, Exported, ExportJob, FileSum, Manifest

_READERS = 8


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


def sha256_of(folder: Path, names: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor(_READERS) as pool:
        return dict(zip(names, pool.map(lambda name: checksum(folder / name).sha256, names), strict=True))


def _require_intact(model: ConvertedModel) -> None:
    """An export would give a damaged model a valid manifest. Without its record, it is converted again."""
    found = sha256_of(Path(model.path), list(model.sha256))
    if damaged := next((name for name, digest in found.items() if digest != model.sha256[name]), ""):
        Path(model.path).with_name("records").joinpath("0.json").unlink(missing_ok=True)
        raise Mistake(f"{model.path}/{damaged} isn't as it was converted.", Cause.DAMAGED_OUTPUT)


def export_with(job: ExportJob, write: Callable[[Path], str]) -> Exported:
    """Publish what `write` puts into a folder, with its manifest. `write` returns how it checked that."""
    _require_intact(job.model)
    with output_folder(Path(job.output)) as folder:
        checked = write(folder)
        files = {name: checksum(folder / name) for name in file_names(folder)}
        manifest = Manifest(model=job.name, step=job.model.step, files=files).encode()
        (folder / MANIFEST).write_bytes(manifest)
    return Exported(
        path=job.output, files=files, checked=checked, manifest_size=len(manifest), layout=job.model.layout
    )
