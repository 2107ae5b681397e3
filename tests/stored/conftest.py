import io
import subprocess
import tarfile
from pathlib import Path

import pytest

RELEASE = "8fd9779"


@pytest.fixture
def release(tmp_path):
    """A folder with the first release's code."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"This checkout's history lacks {RELEASE}.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(tmp_path / "release")
    return tmp_path / "release"
