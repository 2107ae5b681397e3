"""The files of a model's folder, and the manifest that an export gets."""

import hashlib
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jobs.contract.atomic import output_folder
from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.model import MANIFEST, ConvertedModel, Exported, ExportJob, FileSum, Manifest
from jobs.contract.tokenizer_files import tokenizer_digest
from jobs.model.card import CARD

_READERS = 8


def file_names(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def tokenizer_damage(corpus: Corpus) -> str:
    """Empty if the stored tokenizer is the one that made the tokens. Release 0.1.0 kept no digest."""
    path = Path(corpus.tokenizer_dir, "tokenizer.json")
    if not (corpus.tokenizer_dir and corpus.tokenizer_digest):
        return ""
    is_whole = tokenizer_digest(path.read_bytes(), corpus.eod_id) == corpus.tokenizer_digest
    return "" if is_whole else f"{path} is damaged. Remove it, and `pretrain` or `resume` makes it again."


def keep_owners_files(old: Path, new: Path) -> None:
    """A folder that is made again keeps what its owner has added, and a card that may have been edited."""
    for name in file_names(old) if old.is_dir() else ():
        if not ((new / name).exists() or ".safetensors" in name):
            link_files(old, [name], new)
        elif name == CARD and (card := (old / name).read_bytes()) not in (b"", (new / name).read_bytes()):
            (new / f"README.{hashlib.sha256(card).hexdigest()[:6]}.md").write_bytes(card)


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
        keep_owners_files(Path(job.output), folder)
    return Exported(
        path=job.output, files=files, checked=checked, manifest_size=len(manifest), layout=job.model.layout
    )
