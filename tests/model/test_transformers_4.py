"""A converted folder is the same model under transformers 4 and 5."""

import pytest

from tests.model.peers import assert_read_alike, in_transformers_4

pytestmark = pytest.mark.slow


def test_each_architecture_gives_the_same_ids_and_logits(converted):
    from tests.model.read_elsewhere import reading
    from tests.model.samples import ARCHITECTURES

    folders = [converted(name)[1].path for name in ARCHITECTURES]
    for folder, old in zip(folders, in_transformers_4(*folders), strict=True):
        print(folder)
        assert_read_alike(old, reading(folder))
