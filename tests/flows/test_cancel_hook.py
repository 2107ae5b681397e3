"""Cancel in the UI finds a run by what its flow noted as it began."""

import pytest

from tasks.settings import RunSettings


@pytest.mark.slow
def test_it_needs_neither_the_run_file_nor_the_cluster_file(prefect_server, tmp_path, monkeypatch):
    from prefect.client.orchestration import get_client

    from flows import hooks
    from flows.pretrain import pretrain

    (cluster := tmp_path / "cluster.yaml").write_text("{kind: mock, workdir: far, env: {KEY: hidden}}")
    state = pretrain(
        settings=RunSettings(name="a", cluster=str(cluster), stages="provision"), return_state=True
    )
    cluster.unlink()
    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(state.state_details.flow_run_id)
    monkeypatch.setattr(hooks, "someone_cancelled", lambda _: True)
    hooks.cancel_jobs(pretrain, flow_run, state)
    assert (tmp_path / "far/a/cancelled").exists()
    assert "hidden" not in str(flow_run.labels)
