import json
import random
from pathlib import Path

import pytest

from jobs.validate import inventory
from jobs.validate.logs import MAX_BYTES, read_log
from tests.validate.samples import DCGM, NCCL, dcgm

COLLECTED = Path(__file__).parents[3] / "shared" / "tool-outputs"
needs_collected = pytest.mark.skipif(not COLLECTED.exists(), reason="the collected tool outputs aren't here")
LAST_ROW = "     4096    1024  float    sum    -1"


def read(text):
    return read_log(text.encode())


def collected():
    expected = json.loads((COLLECTED / "expected.json").read_text())
    return [(entry, (COLLECTED / entry["file"]).read_text()) for entry in expected]


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True)).encode()


SAVED_AS = {
    "plain": str.encode,
    "CRLF and a BOM": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "no last newline": lambda text: text.rstrip().encode(),
    "Latin-1 around": lambda text: b"caf\xe9\n" + text.encode() + b"\nd\xe9j\xe0\n",
    "coloured": prefixed("\x1b[0m"),
    "timestamps": prefixed("2026-01-02T03:04:05.678901Z "),
}
LAUNCHED_BY = {
    "srun": prefixed(" 3: "),
    "mpirun": prefixed("[1,0]<stdout>:"),
    "pdsh": prefixed("gpu-7: "),
    "kubectl": prefixed("[pod/check-x1/main] 2026-01-02T03:04:05Z "),
    "indented": prefixed("    "),
}


@needs_collected
@pytest.mark.parametrize("form", SAVED_AS)
def test_collected_outputs_give_the_expected_results(form):
    for entry, text in collected():
        found = read_log(SAVED_AS[form](text))
        expected = {key: value for key, value in entry.items() if key in found}
        assert {key: found[key] for key in expected} == expected, entry["file"]


@needs_collected
def test_only_the_collected_failures_that_are_settings_get_a_fix():
    fixed = {Path(entry["file"]).stem: fix for entry, text in collected() if (fix := read(text).get("fix"))}
    assert "fabric manager" in fixed.pop("v3.3-r3-memory-fail-all-fabric-manager")
    assert "nvidia-smi -pm 1" in fixed.pop("v4.2-r1-persistence-mode-fail")
    assert "whole node" in fixed.pop("v4.4-r2-pcie-fail-every-gpu-pass")
    assert not fixed


@needs_collected
def test_damaged_outputs_never_crash_the_reader():
    rng = random.Random(0)
    for _, text in collected():
        for _ in range(15):
            start = rng.randrange(len(text))
            junk = rng.choice(["", "\n", "|", "null", "-", "9" * 30, "[", '"'])
            assert read(text[:start] + junk + text[start + rng.randrange(40) :])["verdict"]
        assert read(text[: len(text) // 3])["verdict"] == "error"


@pytest.mark.parametrize("form", SAVED_AS | LAUNCHED_BY)
@pytest.mark.parametrize("text", [NCCL, DCGM, dcgm(("GPU Memory", "Fail - GPUs: 1, 3"))], ids=range(3))
def test_how_it_was_saved_or_launched_changes_nothing(text, form):
    assert read(text)["verdict"] != "error"
    assert read_log((SAVED_AS | LAUNCHED_BY)[form](text)) == read(text)


@pytest.mark.parametrize(("text", "spare"), [(NCCL, len(" 25.8\n")), (DCGM, 1)], ids=["nccl", "dcgm"])
def test_a_file_cut_anywhere_is_an_error(text, spare):
    assert {read(text[:end])["verdict"] for end in range(0, len(text) - spare, 3)} == {"error"}
    assert read(text + text[: len(text) // 2])["verdict"] == "error"


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "empty"),
        (random.Random(0).randbytes(5000), "binary"),
        (NCCL.encode() + b"\0\0", "binary"),
        (b"All tests passed. OK\n", "no result"),
        (b"{" * 100_000 + b'"DCGM Diagnostic"', "cut short"),
        (b'{"DCGM Diagnostic": {"test_categories": [3]}}', "isn't known"),
        (b'{"config": {}, "results": [{"in_place": {"bus_bw": 1}}]}', "isn't known"),
    ],
    ids=range(7),
)
def test_what_is_no_result_is_an_error(content, why):
    found = read_log(content)
    assert found["verdict"] == "error"
    assert why in found["reason"]


def test_a_file_past_the_limit_is_refused():
    assert "larger than" in read_log(b" " * (MAX_BYTES + 1))["reason"]


@pytest.mark.parametrize(
    "noise",
    [
        "gpu-2:12:34 [0] NCCL INFO Launch mode Parallel 8 16\n",
        "10-0-0-1:11:33 [0] NCCL INFO Connected all rings\n",
        "\n[2026-01-02 03:04:05] gpu-2:12:34 [0] net.cc:7 NCCL WARN slow 3\n\n",
    ],
)
@pytest.mark.parametrize("after", [LAST_ROW, "44.10      0"])
def test_nccl_lines_inside_a_row_are_passed_over(noise, after):
    assert read(NCCL.replace(after, after + noise)) == read(NCCL)


def test_wrong_values_at_any_size_fail_and_a_clean_rerun_does_not_undo_that():
    corrupt = NCCL.replace("22.30      0", "22.30  1e+06")
    for text in (corrupt, corrupt + NCCL):
        assert (read(text)["verdict"], read(text)["wrong"]) == ("fail", 1_000_000)


def test_the_old_error_column_fails_by_its_footer():
    old = NCCL.replace("#wrong", " error").replace("      0", "  2e-07").replace("Rank  0", "Rank 0")
    assert (read(old)["verdict"], read(old)["wrong"]) == ("pass", 0)
    assert read(old.replace("0 OK", "3 FAILED"))["verdict"] == "fail"


def test_an_unreadable_last_row_does_not_fall_back_on_a_smaller_size():
    assert read(NCCL.replace("44.00  44.10", "garbled"))["verdict"] == "error"


@pytest.mark.parametrize(
    "text",
    [
        dcgm(("GPU Memory", "Skip - All")),
        dcgm(("GPU Memory", "Pass - All"), ("PCIe", "Inconclusive")),
        DCGM + "srun: error: gpu-3: task 1: Exited with exit code 235\n",
        DCGM + "Error: Unable to connect to host engine. Host engine connection invalid/disconnected.\n",
    ],
    ids=["skipped", "unknown", "a task failed", "a node had no engine"],
)
def test_a_diagnostic_that_proves_nothing_is_an_error(text):
    assert read(text)["verdict"] == "error"


def test_a_setting_does_not_hide_a_broken_gpu():
    setting = [("Persistence Mode", "Fail"), ("Error", "Persistence mode for GPU 0 is disabled.")]
    assert "nvidia-smi -pm 1" in read(dcgm(deployment=setting))["fix"]
    both = read(dcgm(("GPU Memory", "Fail - All"), deployment=setting))
    assert (both["fix"], both["failed_gpus"]) == ("", [0, 1, 2, 3])


def test_json_of_several_iterations_fails_if_one_does():
    def run(status):
        tests = [{"name": "PCIe", "results": [{"gpu_ids": "0,2", "status": status, "warnings": "replays"}]}]
        return {"DCGM GPU Diagnostic": {"test_categories": [{"category": "Integration", "tests": tests}]}}

    found = read(json.dumps({"iterations": [run("Pass"), run("Fail")]}, indent=1))
    assert (found["verdict"], found["failed_tests"], found["failed_gpus"]) == ("fail", ["PCIe"], [0, 2])


def test_the_inventory_points_out_the_odd_node():
    def node(name, driver="570.1", more=""):
        return inventory.read(f"inventory gpu GPU-{name}, A100, {driver}, [N/A]\n{more}inventory end gpus\n")

    nodes = {"a": node("a"), "b": node("b"), "c": node("c", "535.2", "inventory xid 79\ninventory xid 48\n")}
    assert inventory.oddities(nodes) == {
        "a": [],
        "b": [],
        "c": ["its driver is 535.2, and most nodes have 570.1"],
    }
    assert nodes["c"].facts["xids"] == "48,79"
    assert len({found.hardware for found in nodes.values()}) == 3


def case(name):
    return read_log((Path(__file__).parent / "cases" / name).read_bytes())


def test_a_launchers_marks_inside_a_row_are_read_through():
    found = case("nccl-inline-rank-marks.log")
    assert (found["verdict"], found["busbw_at_largest"], found["wrong"]) == ("pass", 2.7, 0)


def test_a_busy_gpu_is_told_from_a_broken_one_and_a_passing_tests_message_is_kept():
    busy, passed = case("dcgm-nvbandwidth-not-idle.txt"), case("dcgm-pass-with-allocation-error.txt")
    assert (busy["busy"], "idle" in busy["fix"], passed["busy"], passed["verdict"]) == (
        True,
        True,
        False,
        "pass",
    )
    assert passed["warnings"] == [
        "DCGM warns of memory: Couldn't allocate at least 75.0% of GPU memory on GPU 6"
    ]
