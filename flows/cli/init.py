"""`pretrain-flows init`."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from jinja2 import Template

from blocks.local_files import LocalFiles
from blocks.platforms import platform_names
from jobs.contract.errors import Mistake
from jobs.contract.suggest import did_you_mean

_CLUSTER_FILES = {
    "mock": "templates/mock.yaml",
    "slurm": "templates/slurm.yaml",
    "kubernetes": "examples/kubernetes.cluster.yaml",
    **dict.fromkeys(platform_names(), "templates/slurm.yaml"),
    "dgx-cloud": "examples/dgx-cloud.cluster.yaml",
    "parallelcluster": "examples/parallelcluster.cluster.yaml",
    "hyperpod": "examples/hyperpod.cluster.yaml",
    "nephele": "examples/azure.cluster.yaml",
    "gcp-toolkit": "examples/gcp.cluster.yaml",
}
_PLATFORM_HELP = f"One of {', '.join(_CLUSTER_FILES)}. The last four create the cluster."


def init(
    folder: Annotated[Path, Parameter(help="Where to write. By default, here.")] = Path(),
    /,
    *,
    platform: Annotated[str, Parameter(help=_PLATFORM_HELP)] = "mock",
) -> None:
    """Write a commented run.yaml and cluster.yaml. Files that exist are never replaced."""
    if platform not in _CLUSTER_FILES:
        hint = did_you_mean(platform, _CLUSTER_FILES) or f" There are {', '.join(_CLUSTER_FILES)}."
        raise Mistake(f'There is no platform "{platform}".{hint}')
    run_file, cluster_file = folder / "run.yaml", folder / "cluster.yaml"
    if existing := [str(path) for path in (run_file, cluster_file) if path.exists()]:
        raise Mistake(f"{existing[0]} exists. Move it away, or name another folder.")
    values = {"mock": platform == "mock", "platform": platform if platform in platform_names() else ""}
    for path, source in ((run_file, "templates/run.yaml"), (cluster_file, _CLUSTER_FILES[platform])):
        text = files("data").joinpath(source).read_text("utf-8")
        content = Template(text, trim_blocks=True, keep_trailing_newline=True).render(values)
        LocalFiles().create(str(path), content.encode())
    print(f"Wrote {run_file} and {cluster_file}. Edit them, and then:")
    print(f"  pretrain-flows pretrain {run_file} --dry-run\n  pretrain-flows pretrain {run_file}")
