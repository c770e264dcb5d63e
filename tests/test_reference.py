"""The reference pages that `make docs` generates from the source."""

import importlib

import pytest

from docs import make_reference

PAGES = make_reference.pages()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_committed_page_is_current(path):
    assert path.read_text(encoding="utf-8") == PAGES[path], "Run `make docs`."


def test_every_name_in_the_api_reference_can_be_imported():
    paths = make_reference.public_objects()
    assert {"maple_data.open_dataset", "maple_data.vae.load_vae"} <= set(paths)
    for path in paths:
        module, _, name = path.rpartition(".")
        assert hasattr(importlib.import_module(module), name), path


def test_a_function_named_after_its_module_is_described_as_the_function():
    assert "def push(" in PAGES[make_reference.FOLDER / "api.md"]


def test_every_public_function_and_class_has_a_docstring():
    objects = make_reference.public_objects().items()
    assert [path for path, found in objects if not found.is_attribute and not found.docstring] == []
