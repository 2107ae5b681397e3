"""Judge the output of `dcgmi diag`, and tell a wrong setting from a broken GPU."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from jobs.validate.dcgm_formats import JSON_ROOTS, DcgmTest, Diagnosis, read_json, read_tables
from jobs.validate.text import LogVerdict, labelled_lines, last_line, shorten

_BANNER = "Successfully ran diagnostic"
_KNOWN_STATUSES = {"pass", "fail", "warn", "skip", "not run"}
# "Unable to establish a connection" isn't here: since 3.1 dcgmi goes on with an engine of its own.
_FATAL = re.compile(r"Error: (?:Unable to (?:connect|complete|run)|No available|Could not)|dcgmi.*not found")
_TASK_FAILED = re.compile(r"srun: error: (\S+): tasks? [\d,-]+: ")
_BUSY = r"utilization .* greater than|(is|are|was) (busy|not idle|in use)|currently in use"

# By what the test's name or message says.
_SETTING_FIXES = {
    r"persistence mode": "Turn persistence mode on: nvidia-smi -pm 1, as root.",
    r"fabric ?manager|system not yet initialized": (
        "Start the fabric manager: systemctl start nvidia-fabricmanager."
    ),
    _BUSY: "Test it again when its GPUs are idle.",
    r"environment variable": "Unset the CUDA variables that the message names.",
    r"graphics process|other processes": "Stop the other processes that use the GPUs.",
    r"permissions|cgroup": "Give jobs access to all of the node's /dev/nvidia* devices.",
    r"denylist|blacklist|nouveau": "Unload the nouveau driver.",
    r"(?:nvml|cuda main|cuda toolkit|cuda runtime) librar": "Put NVIDIA's libraries on the library path.",
    r"output of child process": "Let the job hold the whole node, with all of its cores.",
}


@dataclass(frozen=True)
class DcgmResult:
    verdict: LogVerdict
    reason: str = ""
    fix: str = ""
    """Given only when settings explain every failure."""
    failed_tests: list[str] = field(default_factory=list)
    failed_gpus: list[int] = field(default_factory=list)
    warned_tests: list[str] = field(default_factory=list)
    warned_gpus: list[int] = field(default_factory=list)
    failed_nodes: list[str] = field(default_factory=list)
    """As srun named them."""
    tables: int = 0
    gpus: int = 0
    """The fewest GPUs that a table covers, or 0 where it doesn't say."""
    tested_hardware: bool = False
    busy: bool = False
    """Every failure says that something else was using the GPU."""
    warnings: list[str] = field(default_factory=list)
    """The messages of tests that didn't fail."""


def recognises(text: str) -> bool:
    marks = (_BANNER, *JSON_ROOTS, "DCGM Version", "host engine", "Unable to complete diagnostic")
    return any(mark in text for mark in marks) or re.search(r"--  ?Deployment  ?--", text) is not None


def read(text: str) -> DcgmResult:
    """Judge the output of one node or of several, one after another or interleaved under labels."""
    diagnoses = _diagnoses(text)
    tests = [test for diagnosis in diagnoses for test in diagnosis.tests]
    failed = [test for d in diagnoses if d.complete for test in d.tests if "fail" in test.statuses]
    warned = [test for test in tests if "warn" in test.statuses]
    failed_nodes = list(dict.fromkeys(_TASK_FAILED.findall(text)))
    problem = next(filter(None, map(_problem, diagnoses)), "") or _problem_around(text, diagnoses)
    fixes = [_fix(test) for test in failed]
    return DcgmResult(
        verdict="fail" if failed else "error" if problem else "pass",
        reason=shorten("; ".join(dict.fromkeys(map(_describe, failed))) or problem, 400),
        fix=" ".join(dict.fromkeys(fixes)) if all(fixes) else "",
        failed_tests=list(dict.fromkeys(test.name for test in failed)),
        failed_gpus=sorted({gpu for test in failed for gpu in test.statuses["fail"]}),
        warned_tests=list(dict.fromkeys(test.name for test in warned)),
        warned_gpus=sorted({gpu for test in warned for gpu in test.statuses["warn"]}),
        failed_nodes=failed_nodes,
        tables=len(diagnoses),
        gpus=min((diagnosis.gpus for diagnosis in diagnoses), default=0),
        tested_hardware=any(_ran(test) for test in tests if test.category != "Deployment"),
        busy=bool(failed) and set(fixes) == {_SETTING_FIXES[_BUSY]},
        warnings=list(dict.fromkeys(_warning(test) for test in tests if _warns(test))),
    )


def _warns(test: DcgmTest) -> bool:
    return "fail" not in test.statuses and ("warn" in test.statuses or any(map(str.strip, test.messages)))


def _warning(test: DcgmTest) -> str:
    return f"DCGM warns of {test.name}" + (f": {shorten(' '.join(test.messages))}" if test.messages else "")


def _diagnoses(text: str) -> list[Diagnosis]:
    streams = defaultdict(list)
    for label, line in labelled_lines(text):
        streams[label].append(line)
    diagnoses = []
    for lines in streams.values():
        stream = "\n".join(lines)
        found = read_tables(lines) + read_json(stream)
        begun = stream.count(_BANNER) + sum(stream.count(f'"{root}"') for root in JSON_ROOTS)
        diagnoses += found + [Diagnosis()] * (begun > len(found))
    return diagnoses


def _ran(test: DcgmTest) -> bool:
    return not {"pass", "fail", "warn"}.isdisjoint(test.statuses)


def _problem(diagnosis: Diagnosis) -> str:
    """Why a run proves nothing, if so."""
    if not diagnosis.complete:
        return "the output is cut short"
    if diagnosis.error:
        return diagnosis.error
    for test in diagnosis.tests:
        if not test.statuses or test.statuses.keys() - _KNOWN_STATUSES:
            return f"{test.name} has a result that isn't known: {', '.join(test.statuses) or 'none'}"
    hardware = [test for test in diagnosis.tests if test.category != "Deployment"]
    if not any(map(_ran, hardware or diagnosis.tests)):
        return "every hardware test was skipped"
    return ""


def _problem_around(text: str, diagnoses: list[Diagnosis]) -> str:
    """What the lines outside the results say of a node that has none."""
    for line in text.splitlines():
        if _FATAL.search(line[:1000]) or _TASK_FAILED.search(line[:1000]):
            return line
    return "" if diagnoses else f"dcgmi printed no result: {last_line(text) or 'no output'}"


def _describe(test: DcgmTest) -> str:
    gpus = sorted(test.statuses["fail"])
    where = f" on GPU{'s' * (len(gpus) > 1)} {', '.join(map(str, gpus))}" if gpus else ""
    return f"{test.name} failed{where}" + (f": {shorten(test.messages[0])}" if test.messages else "")


def _fix(test: DcgmTest) -> str:
    """How to fix the settings that explain the test's every message, if they do."""
    fixes = []
    for message in test.messages or [""]:
        said = " ".join(f"{test.name} {message}".lower().split())
        fixes.append(next((fix for sign, fix in _SETTING_FIXES.items() if re.search(sign, said)), ""))
    if all(fixes):
        return " ".join(dict.fromkeys(fixes))
    return "Change the setting that the message names." if test.blames_configuration else ""
