"""Reading a run file, whose paths on this machine start from its own folder."""

from collections.abc import Sequence
from pathlib import Path

from blocks.parsing import parse_settings, with_assignments
from blocks.yaml_file import read_yaml
from tasks.settings import RunSettings


def read_run_file(file: Path | None, assignments: Sequence[str] = ()) -> tuple[RunSettings, Path]:
    """The settings, and the folder that their `cluster` starts from: the run file's, or the shell's."""
    written = read_yaml(file) if file else {}
    values = with_assignments(written, assignments)
    settings = parse_settings(RunSettings, values, source="" if assignments or not file else str(file))
    folder = file.parent if file else Path()
    for custom in settings.custom_stages:
        custom.files_from = str((folder / Path(custom.files_from).expanduser()).absolute())
    return settings, folder if values.get("cluster") == written.get("cluster") else Path()
