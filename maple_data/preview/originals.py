"""Finding a page as it was rendered: in the dataset, or in a PDF with the same SHA-256."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from maple_core.files import local_file
from maple_data.build.discover import find_pdfs
from maple_data.build.fetch import Fetcher
from maple_data.dataset import Dataset, Page
from maple_data.pages.document import open_pdf
from maple_data.pages.outcome import PdfError
from maple_data.pages.render import render_page


class Originals:
    """Searches `pdfs`, given as to `build --pdfs`, and the folders that builds on this machine read."""

    def __init__(
        self, dataset: Dataset, pdfs: Sequence[str | os.PathLike[str]], passwords: Sequence[str]
    ) -> None:
        self._dataset, self._passwords = dataset, passwords
        self._given = find_pdfs(pdfs)

    def find(self, pages: Sequence[Page]) -> Iterator[Image.Image | str]:
        """For each page its picture, or a sentence that says why there is none."""
        wanted = pa.array({page.doc_id for page in pages}, pa.string())
        batches = (batch.filter(pc.is_in(batch["doc_id"], wanted)) for batch in self._dataset.files())
        sizes = {row["doc_id"]: row["size"] for batch in batches for row in batch.to_pylist()}
        for page in pages:
            stored = page.image
            yield self._from_pdf(page, sizes[page.doc_id]) if stored is None else Image.fromarray(stored)

    def _from_pdf(self, page: Page, size: int) -> Image.Image | str:
        # A source spells the bytes of a name that are not UTF-8 as \xNN. A name can also contain that text.
        raw = re.sub(rb"\\x([89a-f][0-9a-f])", lambda byte: bytes([int(byte[1], 16)]), page.source.encode())
        names = {page.source, os.fsdecode(raw)}
        built_from = (local_file(f"{root}/{name}", root) for root in self._dataset.inputs() for name in names)
        files = [file for file in (*self._given, *built_from) if not file.error]
        named = [file for file in files if file.source == page.source]
        # A renamed file still has its size.
        renamed = [file for file in files if file.source != page.source and file.size == size]
        with contextlib.closing(Fetcher(max_file_mb=math.inf)) as fetcher:
            for file in named + renamed:
                with contextlib.suppress(PdfError):
                    path, doc_id = fetcher.identify(file)
                    if doc_id == page.doc_id:
                        return self._render(path, page)
        if named:
            return "The file of this name has changed since the build, or cannot be read."
        return "The PDF was not found. Give its folder with --pdfs, or build with --images."

    def _render(self, path: str, page: Page) -> Image.Image | str:
        try:
            document = open_pdf(path, self._passwords)
        except PdfError as error:
            return "The PDF is locked. Give --password." if error.reason == "password" else error.detail
        with document:
            rendered = render_page(document[page.number], self._dataset.manifest.settings.max_tiles)
        return Image.fromarray(rendered.unpadded)
