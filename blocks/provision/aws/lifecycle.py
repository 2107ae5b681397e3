"""The scripts that set up each HyperPod node: the user's folder, or AWS's at a pinned commit."""

import http.client
import tarfile
import urllib.error
import urllib.request
import zlib
from pathlib import Path

from blocks.provision import local
from blocks.provision.fields import HyperPodFields
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause

ENTRY = "on_create.sh"
ARCHIVE = "https://github.com/awslabs/awsome-distributed-training/archive/{commit}.tar.gz"
FOLDER = "1.architectures/5.sagemaker-hyperpod/LifecycleScripts/base-config/"
_MOST_FILES, _MOST_BYTES = 1000, 256 * 2**20


def source(settings: HyperPodFields) -> str:
    return settings.lifecycle_scripts or f"{FOLDER} of {ARCHIVE.format(commit=settings.lifecycle_commit)}"


def load(settings: HyperPodFields) -> dict[str, bytes]:
    """The scripts, by their path in the folder."""
    if settings.lifecycle_scripts:
        scripts = _read(Path(settings.lifecycle_scripts).expanduser())
    else:
        scripts = _download(ARCHIVE.format(commit=settings.lifecycle_commit))
        if ENTRY in scripts:
            scripts[ENTRY] = local.with_controller_python(scripts[ENTRY].decode("latin-1")).encode("latin-1")
    if ENTRY not in scripts:
        raise Mistake(f"There is no {ENTRY} in {source(settings)}, and HyperPod starts each node with it.")
    return scripts


def _read(folder: Path) -> dict[str, bytes]:
    scripts: dict[str, bytes] = {}
    size = 0
    try:
        for path in folder.rglob("*") if (folder / ENTRY).is_file() else ():
            name = path.relative_to(folder)
            if path.is_file() and not {".git", "__pycache__"} & set(name.parts):
                size += path.stat().st_size
                if len(scripts) >= _MOST_FILES or size > _MOST_BYTES:
                    raise Mistake(
                        f"{folder} holds over {_MOST_FILES} files or 256 MiB. Keep only scripts there."
                    )
                scripts[name.as_posix()] = _for_linux(path)
    except OSError as error:
        raise Mistake(f"Can't read {error.filename}: {error.strerror}.") from error
    return scripts


def _for_linux(path: Path) -> bytes:
    """bash fails on a script saved with a BOM or CRLF, and would do so a quarter of an hour from now."""
    if path.suffix not in (".sh", ".py"):
        return path.read_bytes()
    try:
        return path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n").encode()
    except UnicodeDecodeError as error:
        raise Mistake(
            f"{path} is not UTF-8 text, as a lifecycle script must be. Save it as UTF-8."
        ) from error


def _download(url: str) -> dict[str, bytes]:
    scripts: dict[str, bytes] = {}
    try:
        with (
            urllib.request.urlopen(url, timeout=60) as reply,
            tarfile.open(fileobj=reply, mode="r|gz") as tar,
        ):
            for member in tar:
                path = member.name.partition("/")[2]
                if not path.startswith(FOLDER):
                    if scripts:
                        # The archive is sorted, so the large remainder holds no more of them.
                        return scripts
                elif member.isfile() and (file := tar.extractfile(member)):
                    scripts[path.removeprefix(FOLDER)] = file.read()
    except (OSError, EOFError, tarfile.TarError, zlib.error, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == 404:
            raise Mistake(f"There is nothing at {url}. Check provision.lifecycle_commit.") from error
        raise TransientError(
            f"Can't fetch AWS's lifecycle scripts from {url}: {error}. "
            "provision.lifecycle_scripts takes a folder of your own.",
            Cause.NETWORK,
        ) from error
    if scripts:
        # tarfile takes a stream that breaks off between two files for a whole one.
        raise TransientError(f"The download of {url} broke off.", Cause.NETWORK)
    return scripts
