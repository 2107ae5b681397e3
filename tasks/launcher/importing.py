"""From a launcher's settings to the text of a run file and a cluster file."""

from dataclasses import dataclass
from typing import Any

import yaml

from blocks.kinds import parse_cluster
from blocks.parsing import parse_settings
from tasks.launcher.cluster import cluster_file, secrets, training_nodes
from tasks.launcher.conf import Conf
from tasks.launcher.data import data_section, prepares_the_pile
from tasks.launcher.training import overrides, train_section
from tasks.settings import RunSettings

RUN_FILE, CLUSTER_FILE = "run.yaml", "cluster.yaml"
_NEEDS_HUGGING_FACE = "It needs a Hugging Face model, which engine nemo1 doesn't make. Engine megatron does."
_STAGES_LEFT_OUT = {
    "data_preparation": "Only the Pile's download is imported. Point data.source at your text.",
    "evaluation": _NEEDS_HUGGING_FACE,
    "export": _NEEDS_HUGGING_FACE,
}
_OVERLAP = "model.ub_tp_comm_overlap"
_SWITCHES = ("debug", "enable_vboost", "api_log")


@dataclass(frozen=True)
class Imported:
    files: dict[str, str]
    """Their text, by name."""
    left_out: dict[str, str]
    """Why each of these settings of the launcher's wasn't carried over."""


def import_conf(conf: Conf) -> Imported:
    cluster = _without_blanks(cluster_file(conf))
    gpus_per_node = parse_cluster(cluster, "the imported cluster").gpus_per_node
    run = _without_blanks(_run_file(conf, on_slurm=cluster["kind"] == "slurm"))
    settings = parse_settings(RunSettings, run, "the imported run")
    found = overrides(conf, settings.train, gpus_per_node)
    if cluster["kind"] == "kubernetes" and found.pop(_OVERLAP, False):
        conf.leave_out(f"training.{_OVERLAP}", "It needs MPI, which jobs on Kubernetes don't have.")
    if found:
        run["train"]["overrides"] = found
    _account_for_the_rest(conf)
    return Imported({RUN_FILE: _as_yaml(run), CLUSTER_FILE: _as_yaml(cluster)}, conf.left_out())


def _run_file(conf: Conf, on_slurm: bool) -> dict[str, Any]:
    data, weights = data_section(conf)
    stages = _stages(conf, data["source"])
    resources = {"train": _time_limit(conf, "training")}
    if on_slurm:
        resources["train"]["sbatch_args"] = training_nodes(conf)
    if "convert" in stages:
        resources["convert"] = _time_limit(conf, "conversion")
        _account_for_conversion(conf)
    if data["source"] == "pile":
        at_once = {"max_parallel": conf.take("data_preparation.run.node_array_size", None)}
        each = _time_limit(conf, "data_preparation") | at_once
        resources |= dict.fromkeys(("download", "extract", "tokenize"), each)
    return {
        "name": conf.take("training.run.name"),
        "cluster": CLUSTER_FILE,
        "stages": stages,
        "data": data,
        "train": train_section(conf, weights),
        "resources": resources,
        "secrets": secrets(conf),
    }


def _stages(conf: Conf, source: Any) -> list[str]:
    """The data stages always run: for data that is ready, they only look at it."""
    theirs = conf.take("stages", [])
    carried = {"training", "conversion", *(["data_preparation"] if prepares_the_pile(conf) else [])}
    for stage in theirs:
        if stage not in carried or (stage == "data_preparation" and source != "pile"):
            conf.leave_out(stage, _STAGES_LEFT_OUT.get(stage, "There is no such stage here."))
    wanted = {"extract": source == "pile", "train": "training" in theirs, "convert": "conversion" in theirs}
    return [
        stage for stage in ("download", "extract", "tokenize", "train", "convert") if wanted.get(stage, True)
    ]


def _time_limit(conf: Conf, group: str) -> dict[str, Any]:
    for key in ("name", "dependency", "results_dir", "array"):
        conf.skip(f"{group}.run.{key}")
    minutes, seconds = divmod(conf.seconds(group), 60)
    clock = f"{minutes // 1440}-{minutes // 60 % 24:02d}:{minutes % 60:02d}:{seconds:02d}"
    return {"time_limit": clock if minutes or seconds else ""}


def _account_for_conversion(conf: Conf) -> None:
    """Skip the conversion's paths and sizes, which repeat training's and are already known."""
    given = conf.section("conversion")
    conf.skip("conversion")
    usual = {
        "run.model_train_name": (conf.values.get("training.run.name"), "This run's own model is converted."),
        "run.nemo_file_name": ("megatron_gpt.nemo", "The file is named megatron_gpt.nemo."),
        "run.pack_nemo_file": (True, "The file is always packed."),
        "model.checkpoint_name": ("latest", "Choose a checkpoint with convert.checkpoint."),
    }
    for key, (value, reason) in usual.items():
        if given.get(key, value) != value:
            conf.leave_out(f"conversion.{key}", reason)


def _account_for_the_rest(conf: Conf) -> None:
    for key in _SWITCHES:
        if not conf.values.get(key):
            conf.skip(key)
    # The launcher itself reads none of these on Slurm or Kubernetes.
    for key in ("numa_mapping", "bcp_no_redirect", "data_preparation.run.bcp_preproc_npernode"):
        conf.skip(key)


def _without_blanks(value: Any) -> Any:
    """Leave out what says nothing, so that defaults apply."""
    if isinstance(value, list):
        return [_without_blanks(item) for item in value]
    if not isinstance(value, dict):
        return value
    items = ((key, _without_blanks(item)) for key, item in value.items())
    return {key: item for key, item in items if item not in (None, "", [], {})}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        # Quotes keep text such as 1e-5 or 0755 from being read back as a number.
        return self.represent_scalar(
            "tag:yaml.org,2002:str", text, '"' if text[:1] in "+-.0123456789" else None
        )

    def represent_items(self, items: list[Any]) -> yaml.Node:
        in_one_line = all(isinstance(item, int | float) or len(str(item)) < 12 for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=in_one_line)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def _as_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
