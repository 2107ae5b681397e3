import pytest

from tests.data.support import save, serving, small_tokenizer


@pytest.fixture
def site():
    with serving() as served:
        yield served


@pytest.fixture
def tokenizer_dir(tmp_path):
    return save(tmp_path / "tokenizer" / "tokenizer.json", small_tokenizer().encode()).parent
