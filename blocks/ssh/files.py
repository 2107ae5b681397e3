"""The shared disk, through the login node's shell. Only a large write takes several round trips."""

import posixpath
import uuid
from base64 import b64encode
from collections.abc import Sequence
from shlex import quote

from blocks.cluster import FileInfo
from blocks.disk_errors import ABSENT
from blocks.shell_files import (
    EVERYTHING,
    RawResult,
    ShellFiles,
    raise_if_failed,
    raise_if_no_hard_links,
    read_command,
    require_absolute,
)
from blocks.ssh.shell import Shell
from jobs.contract.errors import Mistake

_PIECE_BYTES = 2 << 20
"""The most that one script writes, since the shell holds several copies of a script in its memory."""
_DISCARD = '{ [ ! -e "$aside" ] || rm -f "$aside"; }'


class SshFiles(ShellFiles):
    """SFTP isn't used. It has one error for a full disk, a stale handle and a read-only mount, and paramiko's
    client can neither sync a file nor make it private as it is created.
    """

    def __init__(self, shell: Shell, workdir: str = "") -> None:
        super().__init__(shell.exchange, workdir, whole_seconds=True)

    def list_many(self, folders: Sequence[str]) -> dict[str, dict[str, FileInfo]]:
        listed = super().list_many(folders)
        return {folder: _require_utf8_names(folder, entries) for folder, entries in listed.items()}

    def walk(self, folder: str) -> dict[str, FileInfo]:
        return _require_utf8_names(folder, super().walk(folder))

    def read(self, path: str, offset: int = 0, limit: int | None = None) -> bytes | None:
        answer = self._execute([f"try {read_command(path, offset, EVERYTHING if limit is None else limit)}"])
        raise_if_failed("read", path, answer, ABSENT)
        return None if answer.code else answer.output

    def write(self, path: str, content: bytes, private: bool = False) -> None:
        replace = f'no_folder {quote(path)} && mv -f "$aside" {quote(path)}'
        raise_if_failed("write", path, self._write_aside(path, content, private, then=replace))

    def create(self, path: str, content: bytes) -> bool:
        # A link appears with its whole content, and is exclusive on NFS too.
        answer = self._write_aside(path, content, private=False, then=f'ln -T "$aside" {quote(path)}')
        if answer.errors.startswith("ln:") and answer.errors.endswith("File exists"):
            return False
        raise_if_no_hard_links(path, answer)
        raise_if_failed("write", path, answer)
        return True

    def _write_aside(self, path: str, content: bytes, private: bool, then: str) -> RawResult:
        """Write and sync a hidden file beside `path`, which the command `then` finds in $aside."""
        folder = posixpath.dirname(require_absolute(path))
        aside = f"aside={quote(f'{folder}/.{uuid.uuid4().hex}.tmp')}"
        steps = [f"mkdir -p {quote(folder or '/')}"]
        if private:
            # mktemp creates a file with mode 600. A umask wouldn't do, since a default ACL overrides it.
            steps.append(f'made=$(mktemp {quote(f"{folder}/.XXXXXXXXXXXX.tmp")}) && mv "$made" "$aside"')
        offsets = range(0, len(content) or 1, _PIECE_BYTES)
        for offset in offsets:
            steps.append(_put_piece(content[offset : offset + _PIECE_BYTES], offset))
            steps += [then, _DISCARD] if offset == offsets[-1] else []
            script = f"{' && '.join(steps)} || {{ failed=1; {_DISCARD}; }}"
            if (answer := self._execute(["set -o pipefail", aside, script])).code:
                break
            # If the file has gone meanwhile, the next piece would leave a hole in place of this one.
            steps = ['stat "$aside" >/dev/null']
        return answer


def _put_piece(piece: bytes, offset: int) -> str:
    """`printf` is built into the shell, so no process's arguments show the content."""
    write = f'dd of="$aside" bs=65536 oflag=seek_bytes seek={offset} conv=notrunc,fsync status=none'
    return f"printf %s '{b64encode(piece).decode()}' | base64 -d | {write}"


def _require_utf8_names(folder: str, entries: dict[str, FileInfo]) -> dict[str, FileInfo]:
    try:
        "".join(entries).encode()
    except UnicodeEncodeError as error:
        raise Mistake(f"{folder} holds a name that isn't UTF-8. Rename it.") from error
    return entries
