"""The shared disk, over SSH."""

import posixpath
import stat
import threading
import uuid
from collections.abc import Iterator, Sequence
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
from blocks.disk_errors import disk_error
from blocks.shell_files import ShellFiles, raise_if_no_hard_links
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


class _Failed(Exception):
    """SFTP has one word for a full disk, a read-only mount, a stale handle and an I/O error."""


class SshFiles(ShellFiles):
    """One file's content goes by SFTP, and the rest by the shell.

    SFTP lists 100 names a request, and leaves out without a word those that the disk fails on.
    """

    def __init__(self, link: Link, shell: Shell) -> None:
        super().__init__(shell.exchange, whole_seconds=True)
        self._link = link
        self._open: tuple[Stream, paramiko.SFTPClient] | None = None
        self._lock = threading.Lock()
        self._has_hard_links = False

    def stat(self, path: str) -> FileInfo | None:
        try:
            with self._session("read", path) as sftp, suppress(FileNotFoundError):
                return _info(sftp.stat(path))
        except _Failed:
            return super().stat(path)
        return None

    def list_many(self, folders: Sequence[str]) -> dict[str, dict[str, FileInfo]]:
        listed = super().list_many(folders)
        return {folder: _with_names_that_sftp_takes(folder, entries) for folder, entries in listed.items()}

    def walk(self, folder: str) -> dict[str, FileInfo]:
        return _with_names_that_sftp_takes(folder, super().walk(folder))

    def read(self, path: str, offset: int = 0, limit: int | None = None) -> bytes | None:
        try:
            with self._session("read", path) as sftp, suppress(FileNotFoundError):
                return _read(sftp, path, offset, limit)
        except _Failed as failure:
            self._contents("head -v -c 1", [path])  # Raises the cause by name, if it lasts.
            raise Unreachable(f"Can't read {path} on {self._link.name} just now.") from failure
        return None

    def write(self, path: str, content: bytes, private: bool = False) -> None:
        with self._writing(path, content, private) as (sftp, aside):
            sftp.posix_rename(aside, path)

    def create(self, path: str, content: bytes) -> bool:
        if not self._has_hard_links:
            self._require_hard_links(path)
        with self._writing(path, content, private=False) as (sftp, aside):
            try:
                # SFTP's own rename never replaces a file. OpenSSH does it by a link, so it holds on NFS.
                sftp.rename(aside, path)
            except OSError:
                if not _exists(sftp, path):
                    raise
                sftp.remove(aside)
                return False
        return True

    def close(self) -> None:
        was_open, self._open = self._open, None
        if was_open:
            close_quietly(was_open[0])

    def _require_hard_links(self, path: str) -> None:
        """Without them, OpenSSH's rename looks and then renames, and two flows could both succeed."""
        folder = posixpath.dirname(path)
        first, second = (quote(f"{folder}/.{uuid.uuid4().hex}.tmp") for _ in range(2))
        link = f"mkdir -p {quote(folder)} && true >{first} && LC_ALL=C ln {first} {second}"
        answer = self._run(f"{{ {link}; made=$?; rm -f {first} {second}; exit $made; }}".encode())
        # Any other failure is met again by the write itself, which explains it.
        raise_if_no_hard_links(path, answer)
        self._has_hard_links = answer.code == 0

    def _client(self) -> paramiko.SFTPClient:
        opened = self._open
        if opened is None or opened[0].closed:
            self.close()
            stream = self._link.open_sftp()
            opened = self._open = stream, paramiko.SFTPClient(_Channel(stream))  # type: ignore[arg-type]
        return opened[1]

    @contextmanager
    def _writing(self, path: str, content: bytes, private: bool) -> Iterator[tuple[paramiko.SFTPClient, str]]:
        try:
            with self._session("write", path) as sftp, _written_aside(sftp, path, content, private) as aside:
                yield sftp, aside
        except _Failed as failure:
            self._try_writing_beside(path, len(content))
            raise Unreachable(f"Can't write {path} on {self._link.name} just now.") from failure

    def _try_writing_beside(self, path: str, size: int) -> None:
        """The shell's tools name the error that SFTP doesn't."""
        folder = posixpath.dirname(path)
        probe = quote(f"{folder}/.{uuid.uuid4().hex}.tmp")
        steps = (
            f"mkdir -p {quote(folder)} && put {quote(path)} {probe} '' && "
            f"head -c {size} /dev/urandom | dd of={probe} bs=65536 conv=fsync status=none || failed=1"
        )
        self._script("write", [path], [steps, f"rm -f {probe}"], harmless=())
        super().stat(path)  # A name that is too long fails only here.

    @contextmanager
    def _session(self, action: str, path: str) -> Iterator[paramiko.SFTPClient]:
        with self._lock:
            try:
                yield self._client()
            except OSError as error:
                if error.errno is None:
                    raise _Failed from error
                words = error.strerror or str(error)
                raise disk_error(action, f"{path} on {self._link.name}", error.errno, words) from error
            except BaseException as error:
                self.close()
                if isinstance(error, _Lost | EOFError | paramiko.SSHException | paramiko.SFTPError):
                    raise Unreachable(f"Lost the connection to {self._link.name}.") from error
                raise


def _with_names_that_sftp_takes(folder: str, entries: dict[str, FileInfo]) -> dict[str, FileInfo]:
    try:
        "".join(entries).encode()
    except UnicodeEncodeError as error:
        raise Mistake(f"{folder} holds a name that isn't UTF-8. Rename it.") from error
    return entries


def _read(sftp: paramiko.SFTPClient, path: str, offset: int, limit: int | None) -> bytes:
    with sftp.open(path, "rb") as file:
        size = max(0, (file.stat().st_size or 0) - offset)
        end = offset + (size if limit is None else min(size, limit))
        starts = range(offset, end, _PIPELINED)
        return b"".join(_read_range(sftp, file, at, min(at + _PIPELINED, end)) for at in starts)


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
            _sync(sftp, handle)
        finally:
            # A network file system may report a full disk only now.
            sftp._request(CMD_CLOSE, handle)
        yield aside
    except OSError:
        with suppress(OSError):
            sftp.remove(aside)
        raise


def _sync(sftp: Any, handle: bytes) -> None:
    try:
        sftp._request(CMD_EXTENDED, "fsync@openssh.com", handle)
    except OSError as error:
        # Only OpenSSH's server has this request. These are its words for a disk that fails.
        if str(error) == "Failure":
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
