"""Each validation's report is about that validation."""

import re
from pathlib import Path

from blocks.mock.settings import MockSettings
from flows.validation_run import ValidationRun, run_validation
from tasks.reporting.state import RunState, StageState
from tasks.reporting.summary import warnings_of


def test_a_second_validation_shows_its_own_jobs_views_and_news(tmp_path):
    def report(faults=(), **checks):
        cluster = MockSettings(workdir=str(tmp_path), nodes=4, faults=list(faults))
        run_validation(ValidationRun(validation=checks, cluster_name="lab"), cluster)
        return Path(tmp_path, "validation/report.html").read_text()

    first = report([{"node": "node-01", "kind": "gpu_memory"}])
    assert ("bus bandwidth" in first, "Since the last" in first) == (True, False)
    MockSettings(workdir=str(tmp_path)).connect().nodes.drain("node-03", "fan")
    second = report(nccl=False)
    assert re.search(r", in 1 job<", second)
    assert "bus bandwidth" not in second
    assert "lab (mock, in " in second
    assert "node-01 is healthy again" in second
    assert re.findall('class="warning">(.*?)<', second) == ["1 node down or drained"]


def test_a_bad_switch_shows_beside_a_bad_node():
    outputs = {"status": "fail", "nodes": {"a": "faulty"}, "switches": {"leaf-1": "slow"}}
    state = RunState(name="night", stages={"validate": StageState(outputs=outputs)})
    assert warnings_of(state) == ["1 bad node", "bad switch"]
