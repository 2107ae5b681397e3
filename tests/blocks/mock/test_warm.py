"""The default run in tests/flows/test_pipeline.py is forked from the warm process."""

import subprocess
import sys

from blocks.mock import warm

CONVERT = [sys.executable, "-m", "jobs.model.convert"]


def test_a_job_with_variables_that_an_import_may_read_starts_cold(monkeypatch):
    assert warm.warmed(CONVERT, {}) == CONVERT
    monkeypatch.setenv(warm.SOCKET, "socket")
    assert warm.CLIENT in warm.warmed(CONVERT, {"PF_RECORDS": "here"})
    assert warm.warmed(CONVERT, {"HF_TOKEN": "secret"}) == CONVERT


def test_a_job_whose_server_has_gone_runs_by_itself(tmp_path):
    argv = [sys.executable, warm.CLIENT, tmp_path / "gone", sys.executable, "-m", "json.tool"]
    assert subprocess.check_output(argv, input="[ ]", text=True) == "[]\n"
