import pytest


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from tests.model.samples import make_corpus

    return make_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def converted(tmp_path_factory, corpus):
    """Gives an architecture's training model and its conversion, each made once."""
    from functools import cache

    from jobs.model.convert import convert
    from tests.model.samples import convert_job, make_model, save_checkpoint

    @cache
    def of(architecture):
        folder = tmp_path_factory.mktemp(architecture)
        model = make_model(architecture)
        return model, convert(convert_job(save_checkpoint(model, folder), corpus, folder, shard_gb=1e-4))

    return of


@pytest.fixture(scope="session")
def onnx_export(tmp_path_factory, converted):
    from functools import cache

    from jobs.contract.model import ExportJob
    from jobs.model.onnx_graph import export

    @cache
    def of(architecture):
        output = tmp_path_factory.mktemp("onnx") / "onnx"
        return export(ExportJob(output=str(output), model=converted(architecture)[1]))

    return of
