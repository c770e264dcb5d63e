"""Looking at a stand-in repository as its readers do."""

import fnmatch
import io

import pyarrow.parquet as pq
import yaml

from maple_data import open_dataset
from maple_data.dataset.page import page_checksum

REPO = "someone/pages"
URL = f"hf://datasets/{REPO}"


def header(files):
    return yaml.safe_load(files["README.md"].decode().split("---\n")[1])


def contents(location):
    pages = open_dataset(location)
    return [(page.source, page.number, page.text, page.metadata, page_checksum(page)) for page in pages]


def rows_by_card(files):
    """(source, number) of each row that `load_dataset` would find. Without a card it takes every shard."""
    patterns = ["data/*.parquet"]
    if "README.md" in files:
        named = header(files)["configs"][0]["data_files"]
        patterns = [named] if isinstance(named, str) else named[0]["path"]
    assert all(pattern in files for pattern in patterns if "*" not in pattern)
    paths = [
        path
        for pattern in patterns
        for path in ([pattern] if pattern in files else fnmatch.filter(files, pattern))
    ]
    tables = (pq.ParquetFile(io.BytesIO(files[path])).read(["source", "number"]) for path in paths)
    return sorted((row["source"], row["number"]) for table in tables for row in table.to_pylist())


def rows(location):
    return sorted((page.source, page.number) for page in open_dataset(location))


def shard_files(files):
    return {path for path in files if path.startswith("data/")}
