"""What runs in a worker process: one document in, its PDF and its text out."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

from maple_core.children import ChildError
from maple_data.typeset import markdown
from maple_data.typeset.filtering import filter_tree
from maple_data.typeset.latex import LatexReader
from maple_data.typeset.latex_source import prepare
from maple_data.typeset.losses import Losses, kept_characters
from maple_data.typeset.page import PageCompiler, PageError
from maple_data.typeset.pandoc import Element, Pandoc, ParseError
from maple_data.typeset.report import DocumentResult
from maple_data.typeset.text import write_text
from maple_data.typeset.tree import TreeBuilder


def typeset_document(
    pandoc: Pandoc, compiler: PageCompiler, source: str, syntax: str, preamble: str
) -> tuple[DocumentResult, bytes]:
    """The result and the PDF. A document that fails has a reason, and neither text nor pages."""
    losses, reason = Losses(), None
    source = _without_invalid_characters(source, losses)
    prepared = prepare(source if syntax == "latex" else "", preamble)
    content = {"latex": prepared.content, "markdown": markdown.content(source), "text": source}[syntax]
    try:
        latex = LatexReader(pandoc, prepared.definitions, losses)

        def read_raw(raw_syntax: str, raw: str, block: bool) -> list[Element]:
            if raw_syntax == "latex":
                return latex.read_raw(raw, block)
            return markdown.read_raw(latex, losses, raw_syntax, raw)

        if syntax == "latex":
            elements = latex.read(prepared.body)
        elif syntax == "markdown":
            elements = markdown.read_markdown(pandoc, source, latex.definitions_for(source))
        else:
            elements = markdown.read_plain(source)
        blocks = filter_tree(TreeBuilder(read_raw, losses).document(elements), pandoc, compiler, losses)
        text = write_text(blocks)
        if not text.replace("[…]", "").strip():
            raise PageError("nothing in it can be typeset" if source.strip() else "it is empty")
        pdf, pages = compiler.pdf(blocks)
    except (ParseError, PageError, ChildError, RecursionError) as error:
        prefix = {ParseError: "pandoc could not parse it: ", ChildError: "pandoc "}.get(type(error), "")
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else f"{prefix}{error}"
        text, pdf, pages = "", b"", 0
    kept, total = kept_characters(content, text)
    return DocumentResult(text, pages, reason, total, kept, losses.counts, losses.examples), pdf


def _without_invalid_characters(source: str, losses: Losses) -> str:
    """JSON can hold half a surrogate pair, a NUL or a noncharacter, which no parser should see."""

    def drop(match: re.Match[str]) -> str:
        losses.add("glyph", f"U+{ord(match[0]):04X}")
        return ""

    return re.sub("[\0\ud800-\udfff\ufdd0-\ufdef]", drop, re.sub("\r\n?|[\x85\u2028\u2029]", "\n", source))


def start(scratch: str, seconds: float) -> Callable[[str, str, str], tuple[DocumentResult, bytes]]:
    """`typeset_document`, with this process's own pandoc and compiler."""
    return functools.partial(typeset_document, Pandoc(seconds), PageCompiler(Path(scratch, str(os.getpid()))))
