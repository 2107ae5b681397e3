"""The byte streams that carry a shell, whether paramiko, OpenSSH or this machine provides them."""

import re
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from jobs.contract.errors import Mistake

ANSWER_SECONDS = 120.0
"""The longest silence that isn't taken for a dead connection."""


class Stream(Protocol):
    @property
    def closed(self) -> bool: ...

    def sendall(self, data: bytes, /) -> None: ...

    def recv(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


def close_quietly(stream: Stream) -> None:
    """Closing a channel sends a message, which fails on a connection that has dropped."""
    with suppress(OSError, EOFError):
        stream.close()


class ProcessStream(socket.socket):
    """A command's standard input and output as a socket, which gives timeouts and a true end of file."""

    def __init__(self, command: Sequence[str], own_session: bool = True) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(fileno=ours.detach())
        self.settimeout(ANSWER_SECONDS)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the stream)
        self._last_words = ""
        with theirs:
            try:
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=self._errors,
                    start_new_session=own_session,
                )
            except OSError as error:
                super().close()
                self._errors.close()
                raise Mistake(f"Can't run {command[0]}: {error.strerror}.") from error

    @property
    def closed(self) -> bool:
        return self._process.poll() is not None

    def last_words(self) -> str:
        """Close it, and return the end of what the command wrote to standard error."""
        self.close()
        return self._last_words

    def close(self) -> None:
        super().close()
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._process.kill()
        # paramiko's thread closes it too.
        with suppress(ValueError), self._errors as errors:
            errors.seek(0)
            self._last_words = " ".join(errors.read()[-400:].decode(errors="replace").split())


class ProxyStream(ProcessStream):
    """The connection that a ProxyCommand carries, without what the command prints before the server's banner.

    AWS SSM's proxy prints a line long before it is connected, and paramiko waits only 2 seconds after one.
    """

    def __init__(self, command: str) -> None:
        # It keeps the terminal, on which it may ask for a password.
        super().__init__(["sh", "-c", command], own_session=False)
        self._has_banner = False
        self._unfinished_line = b""

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        received = super().recv(size, flags)
        if self._has_banner or not received:
            return received
        lines = self._unfinished_line + received
        if banner := re.search(rb"^SSH-", lines, re.MULTILINE):
            self._has_banner = True
            return lines[banner.start() :]
        self._unfinished_line = lines.rpartition(b"\n")[2]
        # As from a socket that has nothing yet. paramiko asks again until its `banner_timeout` is over.
        raise TimeoutError
