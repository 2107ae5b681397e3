from tests.jobs.corpus.fixtures import site, tokenizer_dir  # noqa: F401
