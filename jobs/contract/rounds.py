"""What a job that restarts in place keeps in `rounds/` of its attempt's folder.

A round is one start of the workers. A participant is one agent's life on one node.

    seats/<participant>.json    where an agent answers
    seats/<participant>.ready   its imports are done, and its tokens copied
    <participant>.joined        it came after the first round began, so the participants are listed again
    <participant>.lost          it has stopped answering
    0001.json                   the round: created exclusively, and the fence of the one before
    0001.alarm                  the first sign of the round's end
    0001/<participant>.json     what each agent then found, with its ranks' hang dumps
"""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, PlainSerializer

from jobs.contract.failures import Cause, Failure, fields_of_event
from jobs.contract.hangs import HangDump
from jobs.contract.records import Record

IN_PLACE = "PF_IN_PLACE"
"""The file with the job's `InPlace`, if it restarts in place. Set by the flow."""
ROUNDS_FOLDER = "rounds"
OVER = "over"
"""In the attempt's folder, with the job's exit code: whatever still runs is stuck, and may be ended."""
GROW_MARKER = "grow"
"""In the attempt's folder: there are nodes for more, so the workers may end at their next checkpoint."""
CHECK_SCRIPT = "node.sh"


def round_path(attempt: str, number: int) -> str:
    return f"{reports_folder(attempt, number)}.json"


def reports_folder(attempt: str, number: int) -> str:
    return f"{attempt}/{ROUNDS_FOLDER}/{number:04d}"


class InPlace(Record):
    files: dict[int, str]
    """The engine's settings file for each number of nodes that may train."""
    workers: int = 1
    """On each node."""
    are_ranks: bool = True
    """Each worker is a rank, and is given torchrun's variables."""
    gpus: bool = False
    checks: list[str] = []
    """The parts of the check script to run after a failure."""
    outlives_nodes: bool = False
    replacement_seconds: float = 0
    """How long a node that the scheduler gives in place of a lost one is waited for."""
    start_seconds: float = 600
    save_seconds: float = 1800
    replace_stragglers: bool = True
    domains: dict[str, str] = {}
    """Each node's NVLink domain, where nodes share any."""


class Participant(Record):
    id: str
    """Sorts in the order in which participants are given ranks."""
    node: str
    address: str
    port: int
    first_round: int = 0
    """The first in which it could have trained."""


class Part(BaseModel, frozen=True):
    """One rank's share of a snapshot."""

    round: int
    step: int
    rank: int


def _from_event_form(stored: object) -> object:
    return fields_of_event(stored) if isinstance(stored, dict) else stored


_ReportedFailure = Annotated[Failure, BeforeValidator(_from_event_form), PlainSerializer(Failure.to_event)]
"""A failure that is stored with the keys of the `failure` event that reported it."""


class Alarm(Record):
    time: float
    cause: Cause
    """`Cause.NONE` when training has reached its end."""


class Report(Record):
    """An agent's, once its workers have ended."""

    failures: list[_ReportedFailure] = []
    finished: bool = False
    leaving: bool = False
    """The scheduler has told it to stop."""
    step: int = 0
    saved: int = 0
    began_save: bool = False
    inventory: str = ""
    """What the passive checks printed."""
    flaw: str = ""
    """What the agent itself found wrong with its node."""
    parts: list[Part] = []
    free_port: int = 0
    hang_dumps: list[HangDump] = []
    """One for each of its ranks that had stalled."""


class Restart(BaseModel):
    """Why a round ended."""

    failure: _ReportedFailure
    noticed: float
    excluded: dict[str, str] = {}
    """The nodes that are lost or failed their checks, and why."""
    replaced: list[str] = []
    """The nodes that no longer train."""


class Round(Record):
    number: int = 0
    began: float = 0
    members: list[Participant] = []
    """In rank order. None at all: the job ends."""
    port: int = 0
    """Of torch's store, on the first member."""
    spares: int = 0
    barred: list[str] = []
    """The participants that may not train again."""
    suspects: list[str] = []
    """Those that train only when no other can."""
    snapshot: Part | None = None
    """Rank 0's part of the snapshot to go on from."""
    holders: list[Participant] = []
    """Where each rank finds its part."""
    kept: int = 0
    """The newest step that any round could have gone on from."""
    fruitless: int = 0
    """How many rounds in a row have failed without moving that on."""
    failed_saves: int = 0
    """How many rounds have begun a save since one was last completed."""
    stragglers: list[float] = []
    """When each was replaced."""
    from_disk: int = 0
    """How many of the rounds so far had no snapshot to go on from after a failure."""
    after: Restart | None = None
    """None for the first round, and for the end of a job that is done."""
