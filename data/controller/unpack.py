"""Starts the controller from this archive, unpacked beside itself: its data are read as files."""

import importlib
import os
import shutil
import sys
import tempfile
import zipfile


def _unpack(archive: str, folder: str) -> None:
    aside = tempfile.mkdtemp(dir=os.path.dirname(folder), prefix=".unpacking-")
    shutil.copymode(os.path.dirname(folder), aside)
    zipfile.ZipFile(archive).extractall(aside)
    try:
        os.rename(aside, folder)
    except OSError:
        shutil.rmtree(aside)


if __name__ == "__main__":
    archive, sys.path[0] = sys.path[0], sys.path[0].removesuffix(".zip")
    if not os.path.isdir(sys.path[0]):
        _unpack(archive, sys.path[0])
    importlib.import_module("flows.cli.controller").main()
