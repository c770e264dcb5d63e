import hashlib
import time

import numpy as np
import pytest

from maple_data.dataset import Page, write_dataset
from tests.stand_in_hub import stand_in_hub


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path / "hub-home") as hub:
        yield hub


@pytest.fixture
def waits(monkeypatch):
    """The seconds that would have been slept between tries."""
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


@pytest.fixture
def make_dataset(tmp_path):
    """A dataset of two-page documents `0.pdf`, `1.pdf`, ..., with one shard for each."""

    def make(documents=3, name="dataset", format="zarr", first=0, **fields):
        def pages():
            for document in range(first, first + documents):
                rng = np.random.default_rng(document)
                for number in range(2):
                    values = {
                        "latents": rng.normal(size=(5, 64)).astype(np.float16),
                        "pos_2d": np.stack([np.arange(5), rng.integers(16, size=5)], axis=1),
                        "background": np.full((16, 16, 3), 255, np.uint8),
                        "size": (250, 256),
                        "text": f"Page {number} of document {document}",
                        "source": f"{document}.pdf",
                        "number": number,
                        "doc_id": hashlib.sha256(b"%d" % document).hexdigest(),
                    }
                    yield Page(**values | fields)

        write_dataset(pages(), tmp_path / name, format=format, shard_pages=2)
        return tmp_path / name

    return make
