"""The commands that write settings: `init`, `import-launcher` and `save-cluster`."""

import re
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from jinja2 import Template

from blocks.kinds import load_cluster
from blocks.local_files import LocalFiles
from blocks.platforms import load_platform, platform_names
from flows.cli.local_prefect import use_prefect
from jobs.contract.errors import Mistake
from jobs.contract.settings import refuse_bare_minutes
from jobs.contract.suggest import did_you_mean
from tasks.launcher.conf import read_conf
from tasks.launcher.importing import RUN_FILE, import_conf
from tasks.reporting.console import printable

_CLUSTER_FILES = {
    "mock": "templates/mock.yaml",
    "slurm": "templates/slurm.yaml",
    "kubernetes": "examples/kubernetes.cluster.yaml",
    **{name: "templates/slurm.yaml" for name in platform_names() if not name.startswith("gke-")},
    "dgx-cloud": "examples/dgx-cloud.cluster.yaml",
    "parallelcluster": "examples/parallelcluster.cluster.yaml",
    "hyperpod": "examples/hyperpod.cluster.yaml",
    "nephele": "examples/azure.cluster.yaml",
    "gcp-toolkit": "examples/gcp.cluster.yaml",
    "gke": "examples/gke.cluster.yaml",
}
_PLATFORM_HELP = f"One of {', '.join(_CLUSTER_FILES)}. The last five create the cluster."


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
    profile = platform if platform in platform_names() else ""
    values = {"mock": platform == "mock", "platform": profile, "gpus": load_platform(profile).gpus_per_node}
    for path, source in ((run_file, "templates/run.yaml"), (cluster_file, _CLUSTER_FILES[platform])):
        text = files("data").joinpath(source).read_text("utf-8")
        content = Template(text, trim_blocks=True, keep_trailing_newline=True).render(values)
        LocalFiles().create(str(path), content.encode())
    print(f"Wrote {run_file} and {cluster_file}. Edit them, and then:")
    print(f"  pretrain-flows pretrain {run_file} --dry-run\n  pretrain-flows pretrain {run_file}")


def import_launcher(
    conf_dir: Annotated[Path, Parameter(name="CONF_DIR", help="The launcher's launcher_scripts/conf.")],
    /,
    *overrides: Annotated[str, Parameter(name="KEY=VALUE", help="Hydra overrides, as its main.py takes.")],
    output: Annotated[Path, Parameter(help="The folder for the two files. This one, if not given.")] = Path(),
    force: Annotated[bool, Parameter(help="Replace files that are there.")] = False,
) -> None:
    """Write the run.yaml and cluster.yaml that do what a NeMo-Framework-Launcher config does.

    Example: pretrain-flows import-launcher launcher_scripts/conf training=gpt3/20b stages=[training]
    """
    imported = import_conf(read_conf(conf_dir, overrides))
    paths = {output / name: text for name, text in imported.files.items()}
    if not force and (present := [str(path) for path in paths if path.exists()]):
        raise Mistake(f"{present[0]} is there already. Choose another --output, or add --force.")
    try:
        output.mkdir(parents=True, exist_ok=True)
        for path, text in paths.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Mistake(f"Can't write {error.filename}: {error.strerror}.") from error
    lines = [f"Wrote {' and '.join(map(str, paths))}."]
    if imported.left_out:
        lines += [
            "",
            "Not carried over:",
            *(f"  {key}: {reason}" for key, reason in imported.left_out.items()),
        ]
    lines += ["", f"Next: pretrain-flows pretrain {shlex.quote(str(output / RUN_FILE))} --dry-run"]
    print(printable("\n".join(lines)))


def save_cluster(
    cluster_file: Annotated[Path, Parameter(name="CLUSTER.yaml", help="The cluster file.")],
    name: Annotated[str, Parameter(help="The block's name. By default, the file's.")] = "",
    *,
    overwrite: Annotated[bool, Parameter(help="Replace a block of that name.")] = False,
) -> None:
    """Save a cluster file as a Prefect block, for the UI's picker and for --cluster."""
    cluster = load_cluster(str(cluster_file))
    # The block would hold it as seconds, and nobody could tell later.
    refuse_bare_minutes("time_limit", cluster.time_limit)
    name = name or re.sub(r"[^a-z0-9]+", "-", cluster_file.stem.lower()).strip("-")
    if not re.fullmatch(r"[a-z0-9-]+", name):
        raise Mistake(f'A block\'s name has only lower-case letters, digits and dashes, unlike "{name}".')
    use_prefect()
    from blocks.registered import save

    print(f"Saved. Use it with: --cluster {save(cluster, name, overwrite)}")
