"""The shared disk, over SFTP."""

import posixpath
import stat
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import paramiko
from paramiko.sftp import (
    CMD_CLOSE,
    CMD_DATA,
    CMD_EXTENDED,
    CMD_OPEN,
    CMD_READ,
    CMD_WRITE,
    SFTP_FLAG_CREATE,
    SFTP_FLAG_EXCL,
    SFTP_FLAG_WRITE,
    int64,
)

from blocks.cluster import FileInfo, Unreachable
from blocks.ssh.shell import Shell, quote
from blocks.ssh.streams import Link, Stream, close_quietly
from jobs.contract.errors import Mistake

_REQUEST = paramiko.SFTPFile.MAX_REQUEST_SIZE
_PIPELINED = 32 * _REQUEST
_GREETING = b"\x02\x00\x00\x00\x03"
"""What follows the length of a server's first packet: SSH_FXP_VERSION, 3."""


class _Lost(Exception):
    """Not an OSError, which is what paramiko raises for a server's refusals and in places swallows."""


class _Channel:
    """A stream as paramiko's SFTP client wants it, without what the user's .bashrc printed first."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._unread: bytes | None = None

    def get_name(self) -> str:
        return "sftp"

    def send(self, data: bytes) -> int:
        with self._ending_on_failure():
            self._stream.sendall(data)
        return len(data)

    def recv(self, size: int) -> bytes:
        if self._unread is None:
            start = b""
            while _GREETING not in start:
                start += self._receive()
            self._unread = start[start.index(_GREETING) - 4 :]
        self._unread = self._unread or self._receive()
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    def _receive(self) -> bytes:
        with self._ending_on_failure():
            if data := self._stream.recv(1 << 16):
                return data
            raise EOFError

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """So that closing an open file afterwards fails at once, and doesn't wait for an answer again."""
        try:
            yield
        except BaseException as error:
            close_quietly(self._stream)
            if isinstance(error, OSError | EOFError | paramiko.SSHException):
                raise _Lost from error
            raise


class SftpFiles:
    def __init__(self, link: Link, shell: Shell) -> None:
        self._link, self._shell = link, shell
        self._open: tuple[Stream, paramiko.SFTPClient] | None = None
        self._lock = threading.RLock()

    def stat(self, path: str) -> FileInfo | None:
        with self._session("read", path) as sftp, suppress(FileNotFoundError):
            return _info(sftp.stat(path))
        return None

    def list(self, folder: str) -> dict[str, FileInfo]:
        with self._session("list", folder) as sftp, suppress(FileNotFoundError):
            found = {
                entry.filename: self.stat(f"{folder}/{entry.filename}")
                if stat.S_ISLNK(entry.st_mode or 0)
                else _info(entry)
                for entry in sftp.listdir_attr(folder)
            }
            return {name: info for name, info in found.items() if info}
        return {}

    def read(self, path: str, offset: int = 0, limit: int | None = None) -> bytes | None:
        with self._session("read", path) as sftp, suppress(FileNotFoundError), sftp.open(path, "rb") as file:
            size = max(0, (file.stat().st_size or 0) - offset)
            end = offset + (size if limit is None else min(size, limit))
            starts = range(offset, end, _PIPELINED)
            return b"".join(_read_range(sftp, file, at, min(at + _PIPELINED, end)) for at in starts)
        return None

    def write(self, path: str, content: bytes, private: bool = False) -> None:
        with self._session("write", path) as sftp, _written_aside(sftp, path, content, private) as aside:
            sftp.posix_rename(aside, path)

    def create(self, path: str, content: bytes) -> bool:
        with self._session("write", path) as sftp, _written_aside(sftp, path, content, False) as aside:
            try:
                # SFTP's own rename never replaces a file. OpenSSH does it by a link, so it holds on NFS.
                sftp.rename(aside, path)
            except OSError:
                if self.stat(path) is None:
                    raise
                sftp.remove(aside)
                return False
        return True

    def remove(self, path: str) -> None:
        removed = self._shell.run("rm", "-rf", "--", path)
        if removed.code:
            raise Mistake(f"Can't remove {path}: {removed.errors.splitlines()[-1]}")

    def free_bytes(self, path: str) -> int:
        existing = f'p={quote(path)}; until [ -e "$p" ]; do p=$(dirname "$p"); done'
        answer = self._shell.script(f"""{existing}; stat -f -c '%a %S' -- "$p" """)
        if answer.code:
            raise Mistake(f"Can't tell the free space of {path}: {answer.errors}")
        blocks, size = map(int, answer.output.split())
        return blocks * size

    def close(self) -> None:
        was_open, self._open = self._open, None
        if was_open:
            close_quietly(was_open[0])

    def _client(self) -> paramiko.SFTPClient:
        if self._open is None or self._open[0].closed:
            self.close()
            stream = self._link.open_sftp()
            self._open = stream, paramiko.SFTPClient(_Channel(stream))  # type: ignore[arg-type]
        return self._open[1]

    @contextmanager
    def _session(self, action: str, path: str) -> Iterator[paramiko.SFTPClient]:
        with self._lock:
            try:
                yield self._client()
            except OSError as error:
                if error.errno is None and action in ("read", "list"):
                    # A stale handle or an I/O error on a network file system arrives as a bare failure.
                    raise Unreachable(f"Can't {action} {path} on {self._link.name} just now.") from error
                # SFTP has one word for a full disk, a spent quota and a read-only mount.
                cause = error.strerror or f"{error}. The disk may be full or read-only"
                raise Mistake(f"Can't {action} {path} on {self._link.name}: {cause}.") from error
            except BaseException as error:
                self.close()
                if isinstance(error, _Lost | EOFError | paramiko.SSHException | paramiko.SFTPError):
                    raise Unreachable(f"Lost the connection to {self._link.name}.") from error
                if isinstance(error, UnicodeDecodeError):
                    raise Mistake(f"{path} holds a name that isn't UTF-8. Rename it.") from error
                raise


def _info(entry: paramiko.SFTPAttributes) -> FileInfo:
    return FileInfo(entry.st_size or 0, float(entry.st_mtime or 0), stat.S_ISDIR(entry.st_mode or 0))


class _Replies(dict[int, bytes]):
    """Collects the data of pipelined reads by request number, as paramiko hands it over."""

    def _async_response(self, kind: int, message: paramiko.Message, number: int) -> None:
        self[number] = message.get_binary() if kind == CMD_DATA else b""


def _read_range(sftp: Any, file: paramiko.SFTPFile, start: int, end: int) -> bytes:
    """In one round trip. paramiko's own prefetching uses a thread, which a dropped connection crashes."""
    replies = _Replies()
    numbers = [
        sftp._async_request(replies, CMD_READ, file.handle, int64(at), min(_REQUEST, end - at))
        for at in range(start, end, _REQUEST)
    ]
    while len(replies) < len(numbers):
        sftp._read_response()
    content = b"".join(replies[number] for number in numbers)
    if len(content) == end - start:
        return content
    # A short reply leaves a hole. Reading in order closes it, or raises the server's error.
    file.seek(start)
    return file.read(end - start)


@contextmanager
def _written_aside(sftp: Any, path: str, content: bytes, private: bool) -> Iterator[str]:
    folder = posixpath.dirname(path)
    aside = f"{folder}/.{uuid.uuid4().hex}.tmp"
    attributes = paramiko.SFTPAttributes()
    attributes.st_mode = 0o600 if private else 0o666
    # paramiko's `open` can't give a file its mode as it is made.
    request = (CMD_OPEN, aside, SFTP_FLAG_WRITE | SFTP_FLAG_CREATE | SFTP_FLAG_EXCL, attributes)
    try:
        _, reply = sftp._request(*request)
    except FileNotFoundError:
        _make_folders(sftp, folder)
        _, reply = sftp._request(*request)
    handle = reply.get_binary()
    try:
        try:
            for at in range(0, len(content), _REQUEST):
                sftp._request(CMD_WRITE, handle, int64(at), content[at : at + _REQUEST])
            with suppress(OSError):  # Only OpenSSH's server has this.
                sftp._request(CMD_EXTENDED, "fsync@openssh.com", handle)
        finally:
            # A network file system may report a full disk only now.
            sftp._request(CMD_CLOSE, handle)
        yield aside
    except OSError:
        with suppress(OSError):
            sftp.remove(aside)
        raise


def _make_folders(sftp: paramiko.SFTPClient, folder: str) -> None:
    missing = []
    while not _exists(sftp, folder):
        missing.append(folder)
        folder = posixpath.dirname(folder)
    for folder in reversed(missing):
        try:
            sftp.mkdir(folder)
        except OSError:
            if not _exists(sftp, folder):  # Otherwise a rival made it.
                raise


def _exists(sftp: paramiko.SFTPClient, path: str) -> bool:
    with suppress(FileNotFoundError):
        return bool(sftp.stat(path))
    return False
