import bz2
import gzip
import lzma

import pytest
import zstandard

from maple_core.errors import MapleError
from maple_core.textfiles import read_rows

JSONL = '{"a": "é\u2028", "b": "1"}\n\n{"a": "x, y", "b": "2"}\n'


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("[1].jsonl", JSONL.encode()),
        ("a.jsonl", JSONL.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.JSONL.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("a.jsonl.bz2", bz2.compress(JSONL.encode())),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())),
        ("a.jsonl.zst", b"".join(zstandard.compress(f"{line}\n".encode()) for line in JSONL.split("\n"))),
        ("a.json", ("[\n" + JSONL.replace("\n\n", ",\n") + "]").encode()),
        ("a.csv", 'a,b\r\né\u2028,1\r\n,\r\n"x, y",2\r\n'.encode("utf-8-sig")),
        ("a.csv", "sep=;\na;b\né\u2028;1\nx, y;2".encode()),
        ("a.tsv", "a\tb\né\u2028\t1\nx, y\t2".encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ordinary_variations_read_the_same(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    values = [row.values for row in read_rows(tmp_path / name)]
    assert values == [{"a": "é\u2028", "b": "1"}, {"a": "x, y", "b": "2"}]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": \n', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n"text"\n', "line 2 is not a JSON object"),
        ("a.jsonl", b'{"a": 1}\n{"a": "\xe9"}\n', "line 2 is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "cannot be read"),
        ("a.jsonl.zst", zstandard.compress(JSONL.encode())[:-9], "cannot be read"),
        ("a.csv", b"a,b\n1,2,3\n", "line 2 has a value under no column"),
        ("a.parquet", b"PAR1", "not a readable Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_line_and_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(MapleError, match=message):
        list(read_rows(tmp_path / name))
