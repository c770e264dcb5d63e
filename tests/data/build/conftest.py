import pytest

from maple_data.build import BuildConfig, build
from maple_data.build.cluster import connect


@pytest.fixture(scope="module")
def local_ray():
    with connect(None, "cpu"):
        yield


@pytest.fixture
def run(local_ray, tmp_path):
    """Builds tmp_path/in into tmp_path/out, on a Ray that the module's tests share."""

    def run(**options):
        defaults = {"pdfs": tmp_path / "in", "out": tmp_path / "out", "workers": 1}
        return build(BuildConfig(**defaults | options))

    return run
