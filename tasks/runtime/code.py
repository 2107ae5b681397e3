"""`jobs/` as one zip file named for its content, so that the code travels with the run."""

import hashlib
import io
import zipfile
from functools import cache
from pathlib import Path

import jobs
from blocks.cluster import Files


@cache
def _archive() -> bytes:
    package = Path(jobs.__file__).parent
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(package.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                # A bare ZipInfo has a fixed date, so the same code gives the same bytes.
                entry = zipfile.ZipInfo(path.relative_to(package.parent).as_posix())
                archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def send_code(files: Files, workdir: str) -> str:
    """Returns the path for the jobs' `PYTHONPATH`."""
    path = f"{workdir}/.code/jobs-{hashlib.sha256(_archive()).hexdigest()[:12]}.zip"
    if files.stat(path) is None:
        files.create(path, _archive())
    return path
