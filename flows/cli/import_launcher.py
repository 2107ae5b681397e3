"""`pretrain-flows import-launcher`."""

import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from jobs.contract.errors import Mistake
from tasks.launcher.conf import read_conf
from tasks.launcher.importing import RUN_FILE, import_conf
from tasks.reporting.console import printable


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
