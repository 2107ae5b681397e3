import json

from flows.cli.validate import read_log
from tests.validate.samples import NCCL, dcgm


def test_the_command_prints_one_json_document(cli, tmp_path):
    (tmp_path / "nccl.log").write_text(NCCL)
    done = cli("read-log", "nccl.log", "--json")
    expected = {
        "verdict": "pass",
        "ranks": 2,
        "largest_size_bytes": 4096,
        "busbw_at_largest": 44.1,
        "wrong": 0,
    }
    assert json.loads(done.stdout).items() >= expected.items()
    assert (done.returncode, done.stderr) == (0, "")


def test_the_exit_code_follows_the_verdict(tmp_path, capsys):
    for text, code, words in [(dcgm(("PCIe", "Fail - GPU: 2")), 2, "PCIe failed on GPU 2"), ("", 1, "empty")]:
        (tmp_path / "log").write_text(text)
        assert read_log(tmp_path / "log") == code
        assert words in capsys.readouterr().out
