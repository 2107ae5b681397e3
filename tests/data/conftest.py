from tests.data.fixtures import site, tokenizer_dir  # noqa: F401
