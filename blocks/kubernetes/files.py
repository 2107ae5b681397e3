"""The volume's files, through the helper pod."""

import posixpath
import re
import stat

from blocks.cluster import FileInfo, Unreachable
from blocks.kubernetes.helper import Answer, Helper
from blocks.kubernetes.settings import KubernetesSettings
from jobs.contract.errors import Mistake

_ENTRY = re.compile(rb"(\d+)/(-?\d+)/[^/.]*(\.\d+)?[^/]*/([0-9a-f]+)/(.*?)//\n", re.DOTALL)
_ABSENT = ("No such file or directory", "Not a directory")
_PASSING = ("Stale file handle", "Input/output error", "Transport endpoint is not connected")
_EVERYTHING = 1 << 60


class PodFiles:
    def __init__(self, settings: KubernetesSettings, helper: Helper) -> None:
        self._settings, self._helper = settings, helper

    def stat(self, path: str) -> FileInfo | None:
        return next(iter(_entries(self._ask("stat", path, harmless=_ABSENT)).values()), None)

    def list(self, folder: str) -> dict[str, FileInfo]:
        return _entries(self._ask("list", folder, harmless=_ABSENT))

    def read(self, path: str, offset: int = 0, limit: int | None = None) -> bytes | None:
        answer = self._ask(f"read {offset} {_EVERYTHING if limit is None else limit}", path, harmless=_ABSENT)
        return None if answer.code else answer.output

    def write(self, path: str, content: bytes, private: bool = False) -> None:
        self._ask(f"write {len(content)} {int(private)}", self._on_volume(path), content)

    def create(self, path: str, content: bytes) -> bool:
        # Asked twice, it would find its own file and report a rival.
        answer = self._helper.ask(
            f"create {len(content)} 0", self._on_volume(path), content, repeatable=False
        )
        if answer.errors.startswith("ln:") and answer.errors.endswith("File exists"):
            return False
        _raise_if_failed("write", path, answer, ())
        return True

    def remove(self, path: str) -> None:
        self._ask("remove", path, harmless=_ABSENT)

    def free_bytes(self, path: str) -> int:
        blocks, size = self._ask("free", path).output.split()
        return int(blocks) * int(size)

    def _on_volume(self, path: str) -> str:
        if self._settings.volume_of(path) is None:
            raise Mistake(f"Can't write {path}: it is on none of the cluster's `volumes`.")
        return path

    def _ask(self, request: str, path: str, content: bytes = b"", harmless: tuple[str, ...] = ()) -> Answer:
        if not path.startswith("/") or "\0" in path:
            raise Mistake(f"{path!r} isn't an absolute path on the cluster.")
        answer = self._helper.ask(request, path, content)
        _raise_if_failed(request.split()[0].replace("stat", "read"), path, answer, harmless)
        return answer


def _raise_if_failed(action: str, path: str, answer: Answer, harmless: tuple[str, ...]) -> None:
    causes = [line.rpartition(": ")[2] for line in answer.errors.replace(path, "").splitlines()]
    if answer.code == 0 or (causes and all(cause in harmless for cause in causes)):
        return
    cause = next((cause for cause in reversed(causes) if cause not in harmless), "it was interrupted")
    raise (Unreachable if cause in _PASSING or not causes else Mistake)(f"Can't {action} {path}: {cause}.")


def _entries(answer: Answer) -> dict[str, FileInfo]:
    return {
        posixpath.basename(name.decode(errors="surrogateescape")): FileInfo(
            int(size), int(seconds) + float(fraction or 0), stat.S_ISDIR(int(mode, 16))
        )
        for size, seconds, fraction, mode, name in _ENTRY.findall(answer.output)
    }
