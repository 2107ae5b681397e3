"""Run a cloud's own command-line tools, unattended and with a deadline."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from blocks.provision import interruptible
from blocks.provision.provisioner import ProvisionReport
from blocks.provision.waiting import Pending, wait
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause
from jobs.contract.settings import format_duration

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_GRACE_SECONDS = 120
"""Terraform needs this long to save its state, without which it forgets machines that are running."""


def require_tools(advice: Mapping[str, str]) -> None:
    """Name every missing command at once, each with how to get it."""
    if missing := [f"  {tool}: {how}" for tool, how in advice.items() if not shutil.which(tool)]:
        raise Mistake(
            "\n".join(["These commands are needed, and aren't on PATH:", *missing]), Cause.MISSING_TOOL
        )


def tail(text: str, lines: int = 15) -> str:
    kept = [line.rstrip() for line in _COLOURS.sub("", text).splitlines() if line.strip()]
    return "\n".join(f"  {line[:500]}" for line in kept[-lines:])


def ask(
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
    stdin: int = subprocess.DEVNULL,
    timeout: float = 600,
) -> subprocess.CompletedProcess[str]:
    """Run a short command. The caller judges its exit code."""
    try:
        return subprocess.run(
            command,
            env={**os.environ, **(env or {})},
            stdin=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as error:
        raise TransientError(
            f"{command[0]} gave no answer in {format_duration(timeout)}.", Cause.TIMEOUT
        ) from error
    except OSError as error:
        raise Mistake(f"Can't run {command[0]}: {error.strerror}.") from error


@dataclass(frozen=True)
class Workshop:
    """Runs long commands in a folder that holds their state, which this flow alone may change."""

    folder: Path
    lock: int
    report: ProvisionReport
    timeout: float
    secrets: Mapping[str, str] = field(repr=False)

    def run(
        self,
        *command: str,
        answer: str = "",
        env: Mapping[str, str] | None = None,
        forced: Mapping[str, str] | None = None,
    ) -> None:
        """The user's own variables win over `env`, and `forced` wins over those."""
        title, log = " ".join(command[:2]), self.folder / "pretrain-flows.log"
        with open(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", interruptible.__file__, *command],
                cwd=self.folder,
                env={**(env or {}), **os.environ, **(forced or {}), **self.secrets},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A tool that outlives a killed flow keeps the lock, so the next flow waits for it.
                pass_fds=[self.lock],
            )
        try:
            assert process.stdin
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(answer.encode())
            code = self._follow(process, title, log)
        finally:
            _stop(process)
        if code != 0:
            how = (
                "failed" if code else f"was stopped after {format_duration(self.timeout)} (provision.timeout)"
            )
            raise Mistake(f"`{title}` {how}. The end of {log}:\n{self._tail(log, 25)}", Cause.TOOL)

    def _follow(self, process: subprocess.Popen[bytes], title: str, log: Path) -> int | None:
        deadline = time.monotonic() + self.timeout
        while (left := deadline - time.monotonic()) > 0:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(min(left, 5))
            self.report.progress(None, f"{title}: {self._tail(log, 1).strip()[:100]}")
        return None

    def _tail(self, log: Path, lines: int) -> str:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 65536))
            text = file.read().decode(errors="replace")
        for secret in self.secrets.values():
            text = text.replace(secret, "***")
        return tail(text, lines)


@contextmanager
def workshop(
    folder: Path, report: ProvisionReport, timeout: float, secrets: Mapping[str, str] | None = None
) -> Iterator[Workshop]:
    with open(folder / ".pretrain-flows.lock", "w") as lock:

        def take() -> Pending | None:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return Pending("another command is at work there")
            return None

        wait(str(folder), take, report, timeout)
        try:
            yield Workshop(folder, lock.fileno(), report, timeout, secrets or {})
        finally:
            # Closing wouldn't do: a daemon that the tool left, such as an SSH master, shares the lock.
            fcntl.flock(lock, fcntl.LOCK_UN)


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline:
            process.poll()
            if not _group_lives(process.pid):
                return
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _group_lives(group: int) -> bool:
    """A wrapper script may end at once, while the Terraform that it started is still saving."""
    import psutil

    for other in psutil.process_iter(["status"]):
        with suppress(ProcessLookupError):
            if other.info["status"] != psutil.STATUS_ZOMBIE and os.getpgid(other.pid) == group:
                return True
    return False
