import os

import pytest

from maple_core.files import local_file
from maple_data.build.fetch import Fetcher
from maple_data.pages.outcome import PdfError


def test_a_touched_file_is_still_read_and_a_changed_or_deleted_one_is_not(tmp_path):
    path = tmp_path / "a.pdf"
    path.write_bytes(b"first")
    file, fetcher = local_file(str(path)), Fetcher(max_file_mb=1)
    doc_id = fetcher.identify(file)[1]
    os.utime(path, (0, 0))
    assert fetcher.locate(file, doc_id) == str(path)
    path.write_bytes(b"second")
    with pytest.raises(PdfError, match="changed during the build"):
        fetcher.locate(file, doc_id)
    path.unlink()
    with pytest.raises(PdfError, match="No such file"):
        fetcher.locate(file, doc_id)
