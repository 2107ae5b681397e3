import json
import sys

import pytest

from flows.cli import main
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401
from tests.runs.study import Study, weights_of, write_text


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "text.jsonl")


@pytest.fixture
def study(tmp_path, text, preloaded_python):
    return Study(tmp_path, text, preloaded_python)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, text, preloaded_python):
    """The study of a run that nothing happened to, and its weights."""
    study = Study(tmp_path_factory.mktemp("undisturbed"), text, preloaded_python)
    return study, weights_of(study.run())


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `pretrain-flows` in this process, with `cluster.yaml`. Gives its JSON, or all that it printed."""
    monkeypatch.chdir(tmp_path)

    def called(*words, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["pretrain-flows", *map(str, words), "--cluster=cluster.yaml"])
        with pytest.raises(SystemExit) as ended:
            main()
        out, errors = capsys.readouterr()
        assert ended.value.code == code, errors
        return json.loads(out) if "--json" in words else errors + out

    return called
