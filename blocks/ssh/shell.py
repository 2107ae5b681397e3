"""One long-lived bash on the login node, which runs every command.

So the login profile and `module add` run once, their banners come before any command's output, and
sshd's limit on channels is never near.
"""

import re
import threading
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from blocks.cluster import Unreachable
from blocks.ssh.streams import Stream, close_quietly

_PLAIN = re.compile(r"[A-Za-z0-9_@%+=:,./-]+")


def quote(word: str) -> str:
    """The word as bash must be given it, always on one line."""
    if _PLAIN.fullmatch(word):
        return word
    if word.isprintable():
        return "'" + word.replace("'", "'\\''") + "'"
    escaped = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in word.encode())
    return "$'" + "".join(escaped) + "'"


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


@dataclass(frozen=True)
class Result:
    code: int
    output: str
    errors: str


class Shell:
    def __init__(self, name: str, open_stream: Callable[[], Stream], setup: str = "") -> None:
        self.name = name
        self._open_stream, self._setup = open_stream, setup
        self._stream: Stream | None = None
        self._lock = threading.Lock()

    def run(self, *command: str) -> Result:
        return self.script(join(command))

    def script(self, text: str) -> Result:
        """Raises `Unreachable` unless the script's end was seen, so no output is ever cut short."""
        with self._lock:
            try:
                return self._exchange(text)
            except BaseException as error:
                # After Ctrl-C too: the rest of this answer must not pass for the next one.
                self.close()
                if isinstance(error, OSError | EOFError):
                    raise Unreachable(f"Lost the connection to {self.name}.") from error
                raise

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            close_quietly(stream)

    def _exchange(self, text: str) -> Result:
        if self._stream is None or self._stream.closed:
            self.close()
            self._stream = self._open_stream()
            self._stream.sendall(f"set +eu; {{ :\n{self._setup}\n}} </dev/null >/dev/null 2>&1\n".encode())
        mark = uuid.uuid4().hex
        # The braces keep bash from running a command whose end the connection lost.
        framed = (
            f"{{ printf {mark}; errors=$( (eval {quote(text)}) 2>&1 >&3 3>&- </dev/null );"
            f' printf "{mark}%s{mark}%s{mark}" $? "$errors"; }} 3>&1\n'
        )
        self._stream.sendall(framed.encode())
        answer = _read_frame(self._stream, mark.encode())
        _, output, code, errors, _ = answer.decode(errors="replace").split(mark)
        return Result(int(code), output, errors.strip())


def _read_frame(stream: Stream, mark: bytes) -> bytearray:
    answer = bytearray()
    while not (mark in answer[-(1 << 17) :] and answer.count(mark) == 4):
        chunk = stream.recv(1 << 16)
        if not chunk:
            raise EOFError
        answer += chunk
    return answer
