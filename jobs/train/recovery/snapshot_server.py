"""Each agent's server, which shows that its node lives and keeps snapshots in its own memory."""

import hmac
import mmap
import socket
import socketserver
import struct
import threading
from contextlib import suppress
from typing import Any

from jobs.contract.failures import Cause
from jobs.contract.rounds import Part, Participant

_REQUEST, _SIZE = struct.Struct("!32sc4Q"), struct.Struct("!Q")
"""The key, the verb, a part's round, step and rank, and its size."""
_PING, _PUT, _GET = b"?", b">", b"<"
_NO_PART = Part(round=0, step=0, rank=0)
_NOTHING = memoryview(b"")
_SILENT_SECONDS = 120


class SnapshotServer(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128

    def __init__(self, address: str, key: bytes) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, 0), socketserver.BaseRequestHandler)
        self._key, self._lock = key, threading.Lock()
        self._parts: dict[Part, mmap.mmap] = {}
        self.farewell = Cause.NONE
        """Why the agent is about to end. It is the answer to a ping, since the disk may not take it."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def parts(self) -> list[Part]:
        with self._lock:
            return list(self._parts)

    def keep_only(self, snapshot: Part | None, before_round: int) -> None:
        """What is newer than the snapshot that training goes on from belongs to steps that are undone."""
        kept = (snapshot.round, snapshot.step) if snapshot else None
        with self._lock:
            self._parts = {
                part: content
                for part, content in self._parts.items()
                if (part.round, part.step) == kept or part.round >= before_round
            }

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError):
            request.settimeout(_SILENT_SECONDS)
            key, verb, number, step, rank, size = _REQUEST.unpack(_receive(request, _REQUEST.size))
            if not hmac.compare_digest(key, self._key):
                return
            part = Part(round=number, step=step, rank=rank)
            if verb == _PUT:
                _fill(request, memoryview(room := self._room_for(part, size)))
                with self._lock:
                    self._parts[part] = room
            answer = memoryview((self._parts.get(part) or b"") if verb == _GET else self.farewell.encode())
            request.sendall(_SIZE.pack(len(answer)))
            _send(request, answer)

    def _room_for(self, part: Part, size: int) -> mmap.mmap:
        """The rank's newest part stays, since the one that comes may never be whole on all ranks."""
        with self._lock:
            own = sorted((each for each in self._parts if each.rank == part.rank), key=_age)
            freed = [self._parts.pop(each) for each in own[:-1]]
        # A bytearray is zeroed under the interpreter's lock, and for that long the agent would seem dead.
        reused = next((each for each in freed if len(each) == size), None)
        return reused or mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def ping(participant: Participant, key: bytes, timeout: float) -> Cause:
    """Returns what is wrong with the agent, if anything: its farewell, or `hang` if it says nothing.

    Raises if its node doesn't take the connection.
    """
    with _connect(participant, timeout) as connection, suppress(TimeoutError):
        return Cause(_ask(connection, key, _PING, _NO_PART).decode())
    return Cause.HANG


def put(participant: Participant, key: bytes, part: Part, content: memoryview) -> None:
    with _connect(participant) as connection:
        _ask(connection, key, _PUT, part, content)


def get(participant: Participant, key: bytes, part: Part) -> bytearray:
    """Empty if the participant doesn't have it."""
    with _connect(participant) as connection:
        return _ask(connection, key, _GET, part)


def _connect(participant: Participant, timeout: float = _SILENT_SECONDS) -> socket.socket:
    return socket.create_connection((participant.address, participant.port), timeout)


def _ask(
    connection: socket.socket, key: bytes, verb: bytes, part: Part, content: memoryview = _NOTHING
) -> bytearray:
    connection.sendall(_REQUEST.pack(key, verb, part.round, part.step, part.rank, len(content)))
    _send(connection, content)
    return _receive(connection, _SIZE.unpack(_receive(connection, _SIZE.size))[0])


def _send(connection: socket.socket, content: memoryview) -> None:
    """Send piece by piece, because the timeout of `sendall` is for the whole content."""
    while content:
        content = content[connection.send(content) :]


def _age(part: Part) -> tuple[int, int]:
    return part.round, part.step


def _receive(connection: socket.socket, size: int) -> bytearray:
    _fill(connection, memoryview(received := bytearray(size)))
    return received


def _fill(connection: socket.socket, rest: memoryview) -> None:
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionResetError("The peer has closed the connection.")
        rest = rest[count:]
