"""The passive checks, and what the agent that decides gathers from the board."""

import subprocess

from jobs.contract.hangs import Stopped, find_stopped
from jobs.contract.placement import Placement
from jobs.contract.rounds import CHECK_SCRIPT, InPlace, Report, Round
from jobs.train.recovery.policy import Findings
from jobs.train.recovery.rendezvous_store import RendezvousStore
from jobs.validate import inventory, passive

_CHECK_SECONDS = 60


def check_node(settings: InPlace, report: Report) -> None:
    command = ["sh", CHECK_SCRIPT, *settings.checks]
    # Not `run`, which after its timeout waits for a process that a dead GPU never lets go.
    script = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, errors="replace")
    try:
        report.inventory = script.communicate(timeout=_CHECK_SECONDS)[0]
    except subprocess.TimeoutExpired:
        script.kill()
        report.flaw = f"its checks didn't end within {_CHECK_SECONDS} s"


def gather(
    board: RendezvousStore, settings: InPlace, last: Round, noticed: float, reported: set[str]
) -> Findings:
    reports = {name: board.report(last.number, name) for name in reported}
    seats = [board.seat(name) for name in board.seated() if name in reports]
    lost = {name: board.why_lost(name) for name in board.lost()}
    ranks_a_node = settings.workers if settings.are_ranks else 0
    stopped = _stopped(reports, last, ranks_a_node) if ranks_a_node else None
    return Findings(noticed, seats, reports, lost, _flaws(reports, settings), stopped)


def _flaws(reports: dict[str, Report], settings: InPlace) -> dict[str, str]:
    read = {name: inventory.read(report.inventory) for name, report in reports.items()}
    whole = {name: each for name, each in read.items() if each.complete}
    flaws = {flaw.node: flaw.text for flaw in passive.flaws(whole) if flaw.severity == "faulty"}
    wanted = Placement().gpus if settings.gpus else 0
    for name, each in whole.items():
        if "nvidia-smi" in each.tools and len(each.gpu_ids) < wanted:
            flaws[name] = f"it shows {len(each.gpu_ids)} of its {wanted} GPUs. {each.problem}".strip()
    return flaws | {name: report.flaw for name, report in reports.items() if report.flaw}


def _stopped(reports: dict[str, Report], last: Round, ranks_a_node: int) -> Stopped | None:
    dumps = sorted(
        (dump for each in reports.values() for dump in each.hang_dumps), key=lambda dump: dump.rank
    )
    return find_stopped(dumps, [seat.node for seat in last.members], ranks_a_node)
