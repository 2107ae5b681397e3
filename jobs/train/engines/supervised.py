"""Runs another's trainer, passes its output on to the log, and says why it failed. Needs no torch."""

import os
import re
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement
from jobs.train import transport
from jobs.train.recovery.failures import explained_failures

_POLL_SECONDS = 0.5
_LONGEST_LINE = 1 << 16
_ERROR = re.compile(r"(?:\[rank\d+\]:)? *([\w.]*(?:Error|Exception)\b.*)")


class _ScriptError(Exception):
    pass


class Supervised:
    def __init__(self, name: str, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        """`arguments` are Python's."""
        self._name = name
        # The progress bar would be cut to this width, and lose its numbers.
        inherited = {name: value for name, value in os.environ.items() if name != "COLUMNS"}
        self._process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            env=inherited | dict(variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._error = ""
        self.stopped = False

    def stop(self) -> None:
        """Ask it to save and end. NeMo's handler takes one signal only."""
        if not self.stopped:
            self.stopped = True
            self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    def lines(self) -> Iterator[list[str]]:
        """Pass its output on to the log, and give the new lines at least twice a second, until it ends."""
        assert self._process.stdout
        pipe, unfinished = self._process.stdout.fileno(), b""
        while True:
            # Its data readers may hold the pipe open after it has gone.
            ended = self._process.poll() is not None
            ready = select.select([pipe], [], [], 0 if ended else _POLL_SECONDS)[0]
            chunk = os.read(pipe, _LONGEST_LINE) if ready else b""
            if not chunk and (ended or ready):
                yield self._passed_on([unfinished])
                return
            *whole, unfinished = re.split(rb"[\r\n]", unfinished + chunk)
            # A progress bar's line has no end until the next one is drawn.
            if len(unfinished) > _LONGEST_LINE or (unfinished.endswith(b"]") and b"%|" in unfinished):
                whole, unfinished = [*whole, unfinished], b""
            yield self._passed_on(whole)

    def wait(self) -> int:
        return self._process.wait()

    def raise_if_failed(self) -> None:
        if code := self._process.wait():
            transport.show_warnings()
        if code < 0:
            raise TransientError(
                f"{self._name} on {Placement().node} was ended by {signal.Signals(-code).name}.",
                Cause.KILLED,
                culprit=Placement().node,
            )
        if code:
            try:
                with explained_failures():
                    raise _ScriptError(self._error)
            except _ScriptError as error:
                message = f"{self._name} ended with exit code {code}. {error}".strip()
                raise Mistake(message, culprit=Placement().node, unexplained=True) from None

    def _passed_on(self, raw: list[bytes]) -> list[str]:
        lines = [line.decode(errors="replace") for line in raw if line.strip()]
        sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
        sys.stdout.buffer.flush()
        for found in filter(None, map(_ERROR.match, lines)):
            self._error = found[1]
        return lines
