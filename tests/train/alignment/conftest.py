import pytest

from tests.runs.conftest import command, slurm, slurm_session, study, text  # noqa: F401
from tests.train.alignment.samples import REWARDS, undecided_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return undecided_model(tmp_path_factory.mktemp("undecided"))


@pytest.fixture
def rewards(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return f"{tmp_path}/rewards.py"
