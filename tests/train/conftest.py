import pytest

from maple_train.config import TrainConfig
from maple_train.training.run import train
from tests.train import tiny


@pytest.fixture(scope="session", autouse=True)
def _own_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAPLE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny.save_llm("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_qwen2(tmp_path_factory):
    return tiny.save_llm("qwen2", tmp_path_factory.mktemp("qwen2"))


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    return tiny.save_llm("gpt2", tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def page_dataset(tmp_path_factory):
    """Ten documents of three pages, each with a text layer."""
    return tiny.save_dataset(tmp_path_factory.mktemp("pages") / "dataset")


@pytest.fixture
def make_config(tiny_llama, page_dataset, tmp_path):
    """Two warmup and four joint steps of the tiny Llama, with the given sections merged in."""

    def make(output=tmp_path / "run", **sections):
        return TrainConfig.model_validate(tiny.settings(tiny_llama, page_dataset, output, **sections))

    return make


@pytest.fixture(scope="session")
def trained_run(tiny_llama, page_dataset, tmp_path_factory):
    """`make_config()`, run to its end, with a sample at each validation. Read it; do not change it."""
    output = tmp_path_factory.mktemp("runs") / "maple"
    values = tiny.settings(tiny_llama, page_dataset, output, validation={"samples": 1})
    return train(TrainConfig.model_validate(values)).output


@pytest.fixture(scope="session")
def text_run(tiny_llama, page_dataset, tmp_path_factory):
    """The text baseline of `trained_run`. Read it; do not change it."""
    output = tmp_path_factory.mktemp("runs") / "text"
    values = tiny.settings(tiny_llama, page_dataset, output, stages=[{"kind": "text", "steps": 4}])
    return train(TrainConfig.model_validate(values)).output
