"""One document in, its PDF and its text out. Runs as a process of its own, which the driver can end."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

from maple_core.children import ChildError
from maple_data.typeset import markdown
from maple_data.typeset.latex import LatexReader
from maple_data.typeset.latex_source import prepare
from maple_data.typeset.losses import Losses, kept_characters
from maple_data.typeset.page import PageError, Press
from maple_data.typeset.pandoc import Element, Pandoc, ParseError
from maple_data.typeset.report import Outcome
from maple_data.typeset.settle import settle
from maple_data.typeset.text import write_text
from maple_data.typeset.tree import Reducer


def set_document(
    pandoc: Pandoc, press: Press, source: str, syntax: str, preamble: str
) -> tuple[Outcome, bytes]:
    """The outcome and the PDF. A document that fails has a reason, and neither text nor pages."""
    losses = Losses()
    source = _decodable(source, losses)
    manuscript = prepare(source if syntax == "latex" else "", preamble)
    content = {"latex": manuscript.content, "markdown": markdown.content(source), "text": source}[syntax]
    try:
        latex = LatexReader(pandoc, manuscript.definitions, losses)

        def unread(raw_syntax: str, raw: str, block: bool) -> list[Element]:
            if raw_syntax == "latex":
                return latex.unread(raw, block)
            return markdown.unread(latex, losses, raw_syntax, raw)

        if syntax == "latex":
            elements = latex.read(manuscript.body)
        elif syntax == "markdown":
            elements = markdown.read_markdown(pandoc, source, latex.needed(source))
        else:
            elements = markdown.read_plain(source)
        blocks = settle(Reducer(unread, losses).document(elements), pandoc, press.missing, losses)
        text = write_text(blocks)
        if not text.replace("[…]", "").strip():
            raise PageError("nothing in it can be set" if source.strip() else "it is empty")
        pdf, pages = press.pdf(blocks)
    except (ParseError, PageError, ChildError, RecursionError) as error:
        prefix = {ParseError: "pandoc could not parse it: ", ChildError: "pandoc "}.get(type(error), "")
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else f"{prefix}{error}"
        total = kept_characters(content, "")[1]
        return Outcome(reason=reason, characters=total, losses=losses.counts, examples=losses.examples), b""
    kept, total = kept_characters(content, text)
    return Outcome(text, pages, None, total, kept, losses.counts, losses.examples), pdf


def _decodable(source: str, losses: Losses) -> str:
    """JSON can hold half a surrogate pair, a NUL or a noncharacter, which no parser should see."""

    def drop(match: re.Match[str]) -> str:
        losses.add("glyph", f"U+{ord(match[0]):04X}")
        return ""

    return re.sub("[\0\ud800-\udfff\ufdd0-\ufdef]", drop, re.sub("\r\n?|[\x85\u2028\u2029]", "\n", source))


def start(scratch: Path, seconds: float) -> Callable[[str, str, str], tuple[Outcome, bytes]]:
    """`set_document`, with this process's own pandoc and compiler."""
    return functools.partial(set_document, Pandoc(seconds), Press(scratch / str(os.getpid())))
