"""How a cloud's long-running tool is started."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from blocks.provision.tools import workshop
from jobs.contract.errors import Mistake
from tests.conftest import wait_for


def test_two_flows_never_run_a_tool_in_one_folder_at_once(lab):
    def rival():
        with workshop(lab.folder, lab.report, 300) as shop:
            shop.run("touch", "rival")

    with ThreadPoolExecutor() as pool:
        with workshop(lab.folder, lab.report, 300):
            waiting = pool.submit(rival)
            wait_for(lambda: lab.report.states)
            assert not (lab / "rival").exists()
        waiting.result()
    assert (lab / "rival").exists()


def test_starting_a_tool_runs_no_fork_hook(lab):
    """The hooks of Prefect, OpenBLAS and others can deadlock while another thread is at work."""
    forks = []
    os.register_at_fork(before=lambda: forks.append("fork"))

    with workshop(lab.folder, lab.report, 300) as shop:
        shop.run("touch", "ran")

    assert (lab / "ran").exists()
    assert not forks


def test_a_tool_gets_its_arguments_its_answer_and_the_usual_signals(lab):
    script = 'read -r answer; echo "$answer $1" > heard; trap -p > ignored'

    with workshop(lab.folder, lab.report, 300) as shop:
        shop.run("bash", "-c", script, "-", "-I 'a' $(b)", answer="yes\n")

    assert (lab / "heard").read_text() == "yes -I 'a' $(b)\n"
    assert not {"SIGINT", "SIGPIPE", "SIGXFSZ"} & set((lab / "ignored").read_text().split())


def test_a_tool_that_cannot_start_is_named(lab):
    (lab / "tool").touch()
    with (
        workshop(lab.folder, lab.report, 300) as shop,
        pytest.raises(Mistake, match=r"Can't run \./tool: Permission denied"),
    ):
        shop.run("./tool")
