from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401
from tests.runs.conftest import command, study, text  # noqa: F401
