import pytest

from tasks.lineage.publishable import publishable, publishable_image, publishable_names


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({"source": ["/fsx/ann/web/*.zst", "team/texts/"]}, {"source": ["*.zst", "texts"]}),
        ({"source": "https://ann:p@w@host/a/b.zst?sig=1"}, {"source": "https://host/a/b.zst"}),
        ({"source": "file:///fsx/ann/a.zst"}, {"source": "a.zst"}),
        (
            {"init_from": "Qwen/Qwen3-8B", "recipe": "gpt3/5b"},
            {"init_from": "Qwen/Qwen3-8B", "recipe": "gpt3/5b"},
        ),
        ({"init_from": "/fsx/ann/lr=3e-4/ckpt"}, {"init_from": "ckpt"}),
        ({"tokenizer": "~/my models/tok/"}, {"tokenizer": "tok"}),
        ({"filters": ["/home/ann/keep.py:keep"]}, {"filters": ["keep.py:keep"]}),
        (
            {
                "overrides": {
                    "a": "--out=/fsx/ann/x",
                    "hub_token": "t",
                    "token": "t",
                    "wandb_token": "t",
                    "wandb.api_key": "k",
                }
            },
            {"overrides": {"a": "--out=x"}},
        ),
        ({"script": {"command": "train --password x"}, "eod_token": "</s>"}, {"eod_token": "</s>"}),
    ],
)
def test_settings_lose_their_paths_and_secrets(given, shown):
    assert publishable(given) == shown


def test_files_keep_only_the_folders_that_tell_them_apart():
    files = ["/fsx/ann/a/0.zst", "/fsx/ann/b/0.zst", "/fsx/ann/b/1.zst", "s3://bucket/c/0.zst"]
    assert publishable_names(files) == ["a/0.zst", "b/0.zst", "1.zst", "s3://bucket/c/0.zst"]


def test_an_image_keeps_its_registry_and_loses_its_folder_and_user():
    images = {
        "nvcr.io/nvidia/nemo:25.07": "nvcr.io/nvidia/nemo:25.07",
        "/fsx/ann/n.sqsh": "n.sqsh",
        "ann@r.io#a/b": "r.io#a/b",
    }
    assert list(map(publishable_image, images)) == list(images.values())
