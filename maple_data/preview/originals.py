"""Finding a page as it was rendered: in the dataset, or in a PDF with the same SHA-256."""

import contextlib
import math
import os
import re
from collections.abc import Sequence

import pyarrow.compute as pc
from PIL import Image

from maple_core.files import InputFile, local_file
from maple_data.build.fetch import Fetcher
from maple_data.dataset import Dataset, Page
from maple_data.pages.document import open_pdf
from maple_data.pages.outcome import PdfError
from maple_data.pages.render import render_page


def find_original(
    dataset: Dataset, page: Page, given: Sequence[InputFile], passwords: Sequence[str]
) -> Image.Image | str:
    """The page's picture, or why there is none. Looks in `given` and where builds on this machine read."""
    if (stored := page.image) is not None:
        return Image.fromarray(stored)
    # A source spells the bytes of a name that are not UTF-8 as \xNN. A name can also contain that text.
    raw = re.sub(rb"\\x([89a-f][0-9a-f])", lambda byte: bytes([int(byte[1], 16)]), page.source.encode())
    names = {page.source, os.fsdecode(raw)}
    built_from = [local_file(f"{root}/{name}", root) for root in dataset.inputs() for name in names]
    named = [file for file in (*given, *built_from) if file.source == page.source and not file.error]
    # A renamed file still has its size.
    records = (batch.filter(pc.field("doc_id") == page.doc_id) for batch in dataset.files() if given)
    sizes = {size for batch in records for size in batch["size"].to_pylist()}
    problem = "The PDF was not found. Give its folder with --pdfs, or build with --images."
    if named:
        problem = "The file of this name has changed since the build, or cannot be read."
    with contextlib.closing(Fetcher(max_file_mb=math.inf)) as fetcher:
        for file in named + [file for file in given if file.size in sizes]:
            try:
                path, doc_id = fetcher.identify(file)
                if doc_id == page.doc_id:
                    with open_pdf(path, passwords) as document:
                        rendered = render_page(document[page.number], dataset.manifest.settings.max_tiles)
                    return Image.fromarray(rendered.unpadded)
            except PdfError as error:
                problem = "The PDF is locked. Give --password." if error.reason == "password" else problem
    return problem
