"""The volume's files, through the helper pod."""

from collections.abc import Mapping

from blocks.disk_errors import ABSENT
from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.helper import Helper
from blocks.shell_files import (
    EVERYTHING,
    ShellFiles,
    raise_if_failed,
    raise_if_no_hard_links,
    require_absolute,
)
from jobs.contract.errors import Mistake


class PodFiles(ShellFiles):
    def __init__(self, settings: KubernetesFields, helper: Helper) -> None:
        super().__init__(lambda script: helper.ask(f"script {len(script)}", "/", script))
        self._settings, self._helper = settings, helper

    def read(self, path: str, offset: int = 0, limit: int | None = None) -> bytes | None:
        request = f"read {offset} {EVERYTHING if limit is None else limit}"
        answer = self._helper.ask(request, require_absolute(path))
        raise_if_failed("read", path, answer, ABSENT)
        return None if answer.code else answer.output

    def write(self, path: str, content: bytes, private: bool = False) -> None:
        request = f"write {len(content)} {int(private)}"
        raise_if_failed("write", path, self._helper.ask(request, self._on_volume(path), content))

    def write_many(self, contents: Mapping[str, bytes]) -> None:
        super().write_many({self._on_volume(path): content for path, content in contents.items()})

    def create(self, path: str, content: bytes) -> bool:
        # Asked twice, it would find its own file and report a rival.
        answer = self._helper.ask(
            f"create {len(content)} 0", self._on_volume(path), content, repeatable=False
        )
        if answer.errors.startswith("ln:") and answer.errors.endswith("File exists"):
            return False
        raise_if_no_hard_links(path, answer)
        raise_if_failed("write", path, answer)
        return True

    def _on_volume(self, path: str) -> str:
        if self._settings.volume_of(require_absolute(path)) is None:
            raise Mistake(f"Can't write {path}: it is on none of the cluster's `volumes`.")
        return path
