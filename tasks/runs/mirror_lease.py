"""Being a mirror's one writer, for as long as the flow lives. No clock but the store's is trusted."""

import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.mirror import Mirror, Writer
from jobs.contract.records import Record
from tasks.runtime.run import Run

BEAT_SECONDS = 10.0
_SILENT_BEATS = 3


class _Token(Record):
    token: str


def writer_token(run: Run) -> str:
    """The same for every flow of this folder, and another for a copy of it elsewhere."""
    own = run.create(f"{run.dir}/mirror/writer.json", _Token(token=uuid.uuid4().hex))
    return fingerprint(own.token, run.dir, run.cluster.kind)


def await_silence(run: Run, mirror: Mirror, token: str) -> None:
    """Returns once no other writer is live. Raises `Mistake` as soon as one shows a sign of life."""
    first, _ = mirror.writer()
    told = False
    while True:
        writer, age = mirror.writer()
        if writer is None or writer.token == token or age > _SILENT_BEATS * BEAT_SECONDS:
            return
        if writer != first:
            raise Mistake(
                f"train.mirror: {mirror.address} is being written by {writer.where}.\n"
                "Stop that run first, or give this one another name or mirror.",
                Cause.MIRROR_TAKEN,
            )
        if not told:
            run.report.of("mirror").note(f"Waiting to see whether {writer.where} still writes there.")
            told = True
        run.dispatcher.pause(run.report, BEAT_SECONDS / 10)


@contextmanager
def holding(run: Run, mirror: Mirror, token: str) -> Iterator[None]:
    where, leaving = f"{run.dir}, followed from {socket.gethostname()}", threading.Event()

    def beat(writer: Writer | None) -> None:
        with mirror.explained():
            mirror.require_writer(token)
            mirror.set_writer(writer)

    def keep_beating() -> None:
        while not leaving.wait(BEAT_SECONDS):
            # A mirror that has been taken is noticed by the next job, which refuses to write its manifest.
            with suppress(PretrainError):
                beat(Writer(token=token, where=where, beat=time.time()))

    with mirror.explained():
        mirror.set_writer(Writer(token=token, where=where, beat=time.time()))
    (thread := threading.Thread(target=keep_beating, daemon=True)).start()
    try:
        yield
    finally:
        leaving.set()
        thread.join(BEAT_SECONDS)
        with suppress(PretrainError):
            beat(None)
