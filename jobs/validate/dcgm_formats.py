"""The table and the JSON that `dcgmi diag` prints, in versions 1 to 4, as lists of tests."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jobs.validate.text import json_objects

JSON_ROOTS = ("DCGM GPU Diagnostic", "DCGM Diagnostic")
_MESSAGE_WIDTH = 45
_CONFIGURATION_SEVERITY = 5
_ROW = re.compile(r"\|([^|]*)\|(.*)\|")
_SECTION = re.compile(r"[|+]-+ +(\w[\w ]*?) +-+\+")
_BORDER = re.compile(r"\+-+\+-+\+")
_STATUS = re.compile(r"(Pass|Fail|Warn|Skip|Not Run)(?: - (?:(All)|(\w+?)s?: ([\d, ]+)\.*))?")
_ENTITY_STATUS = re.compile(r"([A-Za-z_]+) ?(\d+): (Pass|Fail|Warn|Skip|Not Run)")
_MESSAGE_LABEL = re.compile(r"(Warning|Error|Info)(?::.*)?")


@dataclass
class DcgmTest:
    name: str
    category: str
    statuses: dict[str, set[int]] = field(default_factory=dict)
    """The GPUs that have each status. A status of the whole test has none."""
    messages: list[str] = field(default_factory=list)
    blames_configuration: bool = False

    def add(self, status: str, gpus: list[int]) -> None:
        self.statuses.setdefault(status.lower(), set()).update(gpus)


@dataclass
class Diagnosis:
    """One node's run."""

    tests: list[DcgmTest] = field(default_factory=list)
    gpus: int = 0
    complete: bool = False
    error: str = ""


def read_tables(lines: list[str]) -> list[Diagnosis]:
    tables: list[_Table] = []
    for line in map(str.strip, lines):
        row = _ROW.fullmatch(line)
        heading = row is not None and (row[1].strip(), row[2].strip()) == ("Diagnostic", "Result")
        if heading or (not tables and _SECTION.match(line)):
            tables.append(_Table())
        if tables and not heading and not tables[-1].diagnosis.complete:
            tables[-1].read(line)
    return [table.finish() for table in tables]


class _Table:
    def __init__(self) -> None:
        self.diagnosis = Diagnosis()
        self._category = ""
        self._last_label = ""
        self._on_all_gpus: list[tuple[DcgmTest, str]] = []

    def read(self, line: str) -> None:
        if section := _SECTION.match(line):
            self._category = section[1]
        elif _BORDER.fullmatch(line):
            self.diagnosis.complete = bool(self._category)
        elif row := _ROW.fullmatch(line):
            self._read_row(row[1].strip(), row[2])

    def finish(self) -> Diagnosis:
        for test, status in self._on_all_gpus:
            # Messages name the GPUs, whose numbers needn't start at 0 when only some were tested.
            named = {int(found[1]) for text in test.messages if (found := re.match(r"GPU (\d+)", text))}
            test.add(status, list(named if len(named) >= self.diagnosis.gpus else range(self.diagnosis.gpus)))
        return self.diagnosis

    def _read_row(self, label: str, cell: str) -> None:
        self._last_label = label or self._last_label
        tests, message = self.diagnosis.tests, _MESSAGE_LABEL.fullmatch(self._last_label)
        if self._category == "Metadata":
            if self._last_label.startswith("GPU Device IDs"):
                self.diagnosis.gpus += len(re.findall(r"[0-9a-fA-F]{4}", cell))
        elif label and not message:
            tests.append(DcgmTest(label, self._category))
            if not self._read_status(tests[-1], cell.strip()):
                tests[-1].add(cell.strip(), [])
        elif tests and not self._read_status(tests[-1], cell.strip()) and message and message[1] != "Info":
            # Messages wrap in the middle of words, so a piece keeps the spaces at its ends.
            piece = cell[1:].rstrip().ljust(_MESSAGE_WIDTH)
            if label:
                tests[-1].messages.append(piece)
            else:
                tests[-1].messages[-1] += piece

    def _read_status(self, test: DcgmTest, cell: str) -> bool:
        if entity := _ENTITY_STATUS.fullmatch(cell):
            test.add(entity[3], [int(entity[2])] if entity[1] == "GPU" else [])
        elif status := _STATUS.fullmatch(cell):
            test.add(status[1], _numbers(status[4]) if status[3] == "GPU" else [])
            if status[2]:
                self._on_all_gpus.append((test, status[1]))
        else:
            return False
        return True


def _numbers(value: Any) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", str(value))]


def read_json(text: str) -> list[Diagnosis]:
    diagnoses = []
    for document in json_objects(text):
        try:
            diagnoses += [_json_diagnosis(run, root) for run, root in _json_runs(document)]
        except (AttributeError, KeyError, TypeError):
            diagnoses.append(Diagnosis(complete=True, error="its JSON has a form that isn't known"))
    return diagnoses


def _json_runs(document: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    for run in document.get("iterations") or [document]:
        yield from ((run, run[key]) for key in JSON_ROOTS if key in (run or {}))


def _json_diagnosis(run: dict[str, Any], root: dict[str, Any]) -> Diagnosis:
    tests = [
        _json_test(test, str(category["category"]))
        for category in root.get("test_categories") or []
        for test in category.get("tests") or []
    ]
    seen = {gpu for test in tests for gpus in test.statuses.values() for gpu in gpus}
    error = root.get("runtime_error") or run.get("runtime_error") or ""
    return Diagnosis(tests, len(run.get("GPU Device IDs") or seen), complete=True, error=str(error))


def _json_test(fields: dict[str, Any], category: str) -> DcgmTest:
    test = DcgmTest(str(fields["name"]), category)
    severities = []
    for result in filter(None, [*(fields.get("results") or []), fields.get("test_summary")]):
        ids = [result[key] for key in ("gpu_ids", "gpu_id", "entity_id") if key in result]
        if "status" in result:
            test.add(
                str(result["status"]), _numbers(ids) if result.get("entity_group", "GPU") == "GPU" else []
            )
        warnings = result.get("warnings") or []
        for warning in warnings if isinstance(warnings, list) else [warnings]:
            details = warning if isinstance(warning, dict) else {"warning": warning}
            test.messages.append(str(details.get("warning") or details.get("warnings") or ""))
            severities.append(details.get("error_severity"))
    test.blames_configuration = set(severities) == {_CONFIGURATION_SEVERITY}
    return test
