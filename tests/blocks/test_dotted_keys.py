"""A key may be written in a file as messages and `--set` spell it."""

import pytest

from blocks.kinds import load_cluster
from flows.run_file import read_run_file
from jobs.contract.errors import Mistake


def read(folder, text):
    (folder / "run.yaml").write_text(text)
    return read_run_file(folder / "run.yaml")[0]


def test_dotted_keys_join_their_sections_and_names_keep_their_dots(tmp_path):
    settings = read(
        tmp_path,
        """
        train.max_steps: 7
        train: {nodes: 3, optimizer.lr: 1e-3}
        resources.train.cpus: 5
        data.corpora.web.source: /web
        sweep.vary: {train.seed: [1, 2]}
        """,
    )
    assert (settings.train.max_steps, settings.train.nodes, settings.train.optimizer.lr) == (7, 3, 1e-3)
    assert settings.resources["train"].cpus == 5
    assert (list(settings.data.corpora), list(settings.sweep.vary)) == (["web"], ["train.seed"])


def test_so_do_a_cluster_files(tmp_path):
    text = "kind: slurm\nworkdir: /a\nssh.host: login\nenv.A: b\nnode_selector: {nvidia.com/gpu: h}"
    (tmp_path / "c.yaml").write_text(text)
    cluster = load_cluster("c.yaml", tmp_path)
    assert (cluster.ssh.host, cluster.env) == ("login", {"A": "b"})
    assert cluster.node_selector == {"nvidia.com/gpu": "h"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("train.nodes: 1\ntrain: {nodes: 2}", r"run.yaml: train.nodes is given twice"),
        ("train.max_step: 1", 'unknown key "train.max_step". Did you mean "max_steps"'),
    ],
)
def test_a_doubled_or_misspelt_one_is_named(tmp_path, text, words):
    with pytest.raises(Mistake, match=words):
        read(tmp_path, text)
