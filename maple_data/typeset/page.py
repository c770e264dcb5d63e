"""Compile the tree to PDF pages, and find out which characters the fonts lack."""

import io
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import pymupdf
import typst
from fontTools.ttLib import TTFont

from maple_data.typeset.mathml import Layout, characters
from maple_data.typeset.tree import Node

# MuPDF's Noto fonts by its script numbers: Latin, Armenian to Mongolian (24 is CJK), then symbols.
_SCRIPTS = (0, *range(4, 32), 52, 172, 174)
# Layout takes memory in proportion to its input, so a long document is compiled in parts and joined.
_PART_BYTES = 1_500_000
_LONG_WORD = re.compile(r"[^\s\u0e00-\u0eff\u2e80-\U0003ffff]{40}(?=\S)")
_WIDE_FORMULA = 24


class PageError(Exception):
    """The pages could not show all of the text."""


class PageCompiler:
    """Typst with a fixed set of fonts, none from the system, so that pages are the same everywhere."""

    def __init__(self, scratch: Path) -> None:
        fonts, root = scratch / "fonts", scratch / "empty"
        root.mkdir(parents=True)
        _write_fonts(fonts)
        self._template = Path(__file__).with_name("page.typ").read_bytes()
        self._compiler = typst.Compiler(
            root=root,
            font_paths=typst.Fonts(include_system_fonts=False, font_paths=[fonts]),
            package_path=root,
            package_cache_path=root,
        )
        self._checked, self._missing = {*map(chr, range(32, 127)), "\n"}, set[str]()

    def missing(self, wanted: set[str]) -> set[str]:
        """The characters that no font has. Typst would print each as an empty box, without a warning."""
        if new := wanted - self._checked:
            self._missing |= {c for c in new if unicodedata.category(c) in ("Cc", "Cs", "Co", "Cn")}
            self._missing |= self._probe(sorted(new - self._missing))
            self._checked |= new
        return wanted & self._missing

    def _probe(self, batch: list[str]) -> set[str]:
        """Find the characters without a glyph by compiling them, and bisecting if that fails."""
        try:
            self.pdf([{"t": "para", "c": [" ".join(batch)]}])
        except PageError:
            half = len(batch) // 2
            return self._probe(batch[:half]) | self._probe(batch[half:]) if half else set(batch)
        return set()

    def pdf(self, blocks: list[Node]) -> tuple[bytes, int]:
        """The PDF and its page count. The same tree gives the same bytes."""
        with pymupdf.open() as whole:
            parts = list(_parts([_with_fit_hints(block) for block in blocks]))
            for part in parts:
                data = self._compile(part)
                with pymupdf.open(stream=data) as pdf:
                    _check_glyphs(pdf)
                    if len(parts) == 1:
                        return data, len(pdf)
                    whole.insert_pdf(pdf)
            return whole.tobytes(deflate=True, no_new_id=True), len(whole)

    def _compile(self, blocks: list[Node]) -> bytes:
        try:
            data = self._compiler.compile(
                self._template, format="pdf", sys_inputs={"tree": json.dumps(blocks)}, pdf_tags=False
            )
        except typst.TypstError as error:
            raise PageError(f"typst failed: {error.message}") from None
        assert isinstance(data, bytes)
        return data


def _write_fonts(folder: Path) -> None:
    folder.mkdir()
    for script in _SCRIPTS:
        font = pymupdf.Font(script=script)
        data = font.buffer
        tables = TTFont(io.BytesIO(data), recalcBBoxes=False, recalcTimestamp=False)
        if tables["name"].getDebugName(6) is None:  # Typst cannot embed a font with no PostScript name.
            tables["name"].setName(font.name.replace(" ", ""), 6, 3, 1, 0x409)
            tables.save(folder / f"{script}.otf")
        else:
            (folder / f"{script}.otf").write_bytes(data)


def _with_fit_hints(node: Node) -> Node:
    """`node` with what page.typ needs to keep it inside the page."""
    if isinstance(node, str):
        return _LONG_WORD.sub("\\g<0>\u200b", node)
    if node["t"] == "math":
        return {"t": "math", "display": node["display"], "layout": node["layout"], "fit": _may_overflow(node)}
    return {**node, "c": [_with_fit_hints(child) for child in node["c"]]}


def _may_overflow(formula: dict[str, Layout]) -> bool:
    """Measuring a formula lays it out twice, so only formulas that could be too large are measured."""
    layout, run = formula["layout"], 0
    for part in layout["c"] if layout["t"] == "row" else [layout]:
        breaks = not formula["display"] and part.get("s") in ("=", "+", "−", "<", ">", "≤", "≥", "→", "×")
        run = 0 if breaks else run + sum(1 for _ in characters(part)) + 2 * abs(part.get("em", 0))
        if run > _WIDE_FORMULA:
            return True
    return False


def _parts(blocks: list[Node]) -> Iterator[list[Node]]:
    part: list[Node] = []
    size = 0
    for block in blocks:
        part.append(block)
        size += len(json.dumps(block))
        if size > _PART_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part


def _check_glyphs(pdf: pymupdf.Document) -> None:
    """Read the pages back: typst neither warns of a missing glyph nor of one beyond the paper's edge."""
    for page in pdf:
        width, height = page.rect.br
        for span in page.get_texttrace():
            for code, glyph, (x, y), _ in span["chars"]:
                if glyph == 0:
                    raise PageError(f"no font has a glyph that page {page.number + 1} needs")
                if not (0 <= x < width - 3 and 0 < y <= height) and not chr(code).isspace():
                    raise PageError(f"something on page {page.number + 1} is too large for the paper")
