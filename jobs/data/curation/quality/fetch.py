"""Fetch a classifier from the hub, so that the jobs which score need no internet."""

from pathlib import Path

from jobs.contract import program
from jobs.contract.atomic import output_folder
from jobs.contract.errors import Mistake
from jobs.contract.quality import Classifier, FetchClassifierRequest
from jobs.hub_download import download_model

_KEY = "data.curate.quality.model"
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "merges.txt", "*.model", "special_tokens_map.json")


def fetch_classifier(request: FetchClassifierRequest) -> Classifier:
    """Download its config, its weights and its tokenizer."""
    name, _, revision = request.hub_id.partition("@")
    with output_folder(Path(request.folder)) as folder:
        download_model(name, revision or "main", folder, _KEY, _TOKENIZER_FILES)
        if not (folder / "config.json").exists():
            raise Mistake(f"{_KEY}: {name} has no config.json. Download a fastText model, and name its file.")
        sizes = {
            f"{request.folder}/{each.name}": each.stat().st_size
            for each in folder.iterdir()
            if each.is_file()
        }
    return Classifier(kind="transformers", path=request.folder, file_sizes=sizes)


if __name__ == "__main__":
    program.main(FetchClassifierRequest, fetch_classifier)
