"""Exports the converted model as it is, with a manifest, and the evaluation's results in its card."""

from pathlib import Path

from jobs.contract.model import Exported, ExportJob
from jobs.contract.program import main
from jobs.model.card import CARD, table
from jobs.model.folders import export_with, link_files


def export(job: ExportJob) -> Exported:
    """Link a converted model's files into a folder for publishing."""
    source = Path(job.model.path)

    def write(folder: Path) -> str:
        link_files(source, [name for name in job.model.files if name != CARD], folder)
        card = (source / CARD).read_text(encoding="utf-8")
        evaluation = "\n" + table("Evaluation", job.results) if job.results else ""
        (folder / CARD).write_text(card + evaluation, encoding="utf-8")
        return "its weights are the converted model's own files"

    return export_with(job, write)


if __name__ == "__main__":
    main(ExportJob, export)
