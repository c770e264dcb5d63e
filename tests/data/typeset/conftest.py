import unicodedata
from dataclasses import dataclass

import pymupdf
import pytest

from maple_data.typeset.page import PageCompiler
from maple_data.typeset.pandoc import Pandoc
from maple_data.typeset.report import DocumentResult
from maple_data.typeset.worker import typeset_document


@dataclass
class Result:
    outcome: DocumentResult
    pdf: bytes

    @property
    def text(self):
        return self.outcome.text

    @property
    def page(self):
        """The text layer, with mathematical letters as plain ones and no spaces."""
        with pymupdf.open(stream=self.pdf) as pdf:
            layer = unicodedata.normalize("NFKC", "".join(page.get_text() for page in pdf))
        return "".join(layer.replace("\u200b", "").split())

    def origins(self):
        """Where each character last stands on the first page."""
        with pymupdf.open(stream=self.pdf) as pdf:
            glyphs = [glyph for span in pdf[0].get_texttrace() for glyph in span["chars"]]
        return {unicodedata.normalize("NFKC", chr(glyph[0])): glyph[2] for glyph in glyphs}

    def both(self, *words):
        return all(word in self.text and "".join(word.split()) in self.page for word in words)

    def neither(self, *words):
        return not any(word in self.text or word in self.page for word in words)


@pytest.fixture(scope="session")
def set_text(tmp_path_factory):
    """Sets one document in this process, with the real pandoc and typst."""
    pandoc, compiler = Pandoc(300), PageCompiler(tmp_path_factory.mktemp("compiler"))
    yield lambda source, syntax="markdown", preamble="": Result(
        *typeset_document(pandoc, compiler, source, syntax, preamble)
    )
    pandoc.close()
