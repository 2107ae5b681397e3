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
from blocks.shell_files import RawResult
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
class CommandResult:
    code: int
    output: str
    errors: str


class Shell:
    def __init__(self, name: str, open_stream: Callable[[], Stream], setup: str = "") -> None:
        self.name = name
        self._open_stream, self._setup = open_stream, setup
        self._stream: Stream | None = None
        self._lock = threading.Lock()

    def run(self, *command: str) -> CommandResult:
        return self.script(join(command))

    def script(self, text: str) -> CommandResult:
        answer = self.exchange(text.encode(errors="surrogateescape"))
        return CommandResult(answer.code, answer.output.decode(errors="replace"), answer.errors)

    def exchange(self, script: bytes) -> RawResult:
        """Raises `Unreachable` unless the script's end was seen, so no output is ever cut short."""
        with self._lock:
            try:
                return _exchange(self._opened(), script)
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

    def _opened(self) -> Stream:
        stream = self._stream
        if stream is None or stream.closed:
            self.close()
            stream = self._stream = self._open_stream()
            stream.sendall(f"set +eu; {{ :\n{self._setup}\n}} </dev/null >/dev/null 2>&1\n".encode())
        return stream


def _exchange(stream: Stream, script: bytes) -> RawResult:
    mark = uuid.uuid4().hex
    # bash runs nothing of a script whose end the connection lost, since `read` then fails.
    request = (
        f"{{ LC_ALL=C IFS= read -rN {len(script)} pf_script || exit; printf {mark};"
        ' errors=$( (eval "$pf_script") 2>&1 >&3 3>&- </dev/null );'
        f' printf "{mark}%s{mark}%s{mark}" $? "$errors"; }} 3>&1\n'
    )
    stream.sendall(request.encode() + script)
    _, output, code, errors, _ = bytes(_read_frame(stream, mark.encode())).split(mark.encode())
    return RawResult(output, int(code), errors.decode(errors="replace").strip())


def _read_frame(stream: Stream, mark: bytes) -> bytearray:
    answer = bytearray()
    while not (mark in answer[-(1 << 17) :] and answer.count(mark) == 4):
        chunk = stream.recv(1 << 16)
        if not chunk:
            raise EOFError
        answer += chunk
    return answer
