"""Markdown with TeX mathematics, and plain text, to pandoc's tree.

Most "Markdown" in a corpus is really plain prose. So the dialect is narrow, and what could be either
arithmetic or markup is read as arithmetic.
"""

import json
import re

from maple_data.typeset.latex import LatexReader
from maple_data.typeset.latex_source import DEFINITION
from maple_data.typeset.losses import Losses
from maple_data.typeset.pandoc import Element, Pandoc

_SYNTAX = (
    "markdown_strict+tex_math_dollars+tex_math_single_backslash+raw_tex+latex_macros+pipe_tables+footnotes"
    "+backtick_code_blocks+fenced_code_blocks+strikeout+intraword_underscores+startnum+space_in_atx_header"
    "+lists_without_preceding_blankline+all_symbols_escapable+markdown_in_html_blocks"
)
_FRONT_MATTER = re.compile(r"\A---\n((?:[\w-]+:.*\n(?:[ \t-].*\n)*?)+)(?:---|\.\.\.)\n")
_LINE = r"(?:[^\n]|\n(?![ \t]*\n))"  # Any character short of a blank line.
_SPANS = re.compile(
    r"(?P<fence>^[ \t]*(?:```+|~~~+))(?s:.*?)^(?P=fence)|`[^`\n]+`"
    r"|(?:\A|(?<=\n\n))(?P<indent>(?: {4}|\t)[ \t]*)(?=.*(?:\$.*(?:\\[a-z]{2}|\^).*\$|\$\$$|\\\[|\\begin\{))"
    r"|^(?P<number>[0-9]{1,9})(?=\. )|\[asy\](?P<asy>(?s:.*?))\[/asy\]"
    rf"|\\\({_LINE}*?\\\)|\\\[{_LINE}*?\\\]|\\begin\{{(?P<name>[\w*]+)\}}(?s:.*?)\\end\{{(?P=name)\}}|\\."
    rf"|\$\$(?P<display>(?s:.{{1,4000}}?))\$\$|\$(?P<inline>(?:\\.|(?![$\\]){_LINE})++)\$(?!\d)"
    r"|(?P<literal>\$|(?<=[0-9A-Za-z)])\*(?=[0-9A-Za-z($]|\.\d)|_{4,}(?=.*\w)|(?<=\w )_{3,})",
    re.MULTILINE,
)
_TAG = re.compile(
    r"<!--.*-->|</?(a|b|i|u|p|br|hr|em|strong|span|div|center|font|small|code|pre|ul|ol|li|h[1-6]|sub|sup"
    r"|table|thead|tbody|tr|td|th|details|summary|blockquote|img)(\s+[\w-]+=(\"[^\"]*\"|'[^']*'|\w+))*\s*/?>",
    re.DOTALL | re.IGNORECASE,
)
_MAX_PARAGRAPH_LINES = 400
# Literal marks pass through pandoc as noncharacters. A backslash would show inside code.
_HIDE, _SHOW = str.maketrans("$*_", "\ufdd0\ufdd1\ufdd2"), str.maketrans("\ufdd0\ufdd1\ufdd2", "$*_")


def read_markdown(pandoc: Pandoc, source: str, definitions: str) -> list[Element]:
    if front := _FRONT_MATTER.match(source):
        title = re.search(r"^title:\s*[\"']?(.*?)[\"']?\s*$", front[1], re.MULTILINE)
        source = (f"# {title[1]}\n\n" if title else "") + source[front.end() :]
    pieces, position = [f"{definitions}\n"], 0
    number = 0
    while match := _SPANS.search(source, position):
        text, end = _rewrite_span(match)
        if match["number"]:
            # Pandoc would renumber exercises 3 and 7 as 3 and 4. A comment ends its list.
            previous, number = number, int(match["number"])
            follows = number == previous + 1 or number == previous == 1
            text = text if follows else f"\n<!-- -->\n\n{text}"
        pieces += [source[position : match.start()], text]
        position = end
    blocks, _ = pandoc.read("".join([*pieces, source[position:]]), _SYNTAX)
    return json.loads(json.dumps(blocks, ensure_ascii=False).translate(_SHOW))


def _rewrite_span(match: re.Match[str]) -> tuple[str, int]:
    """A span rewritten so that pandoc reads it as intended, and the position at which to continue."""
    if match["asy"] is not None:  # The source of a drawing, as in the MATH dataset.
        return f"\n\n~~~~~~\n{match[0]}\n~~~~~~\n\n", match.end()
    if match["indent"]:  # Indented mathematics is not code.
        return "", match.end()
    if match["literal"]:
        return match[0].translate(_HIDE), match.end()
    if match["display"]:
        without_comments = re.sub(r"(?<!\\)%.*\n", "\n", match["display"])
        return "$$" + re.sub(r"\n\s*", " ", without_comments) + "$$", match.end()
    if match["fence"]:  # Pandoc reads no fence whose first line it does not understand.
        return match["fence"] + match[0][match[0].index("\n") :], match.end()
    if inline := match["inline"]:
        if _is_price(inline, match.string[match.end() : match.end() + 1]):
            return "$".translate(_HIDE), match.start() + 1  # The second $ may still open a formula.
        if inline == inline.strip():
            return match[0], match.end()
        # Pandoc wants no space inside the dollars. A final `\ ` is a space too.
        return "$" + re.sub(r"(?<!\\)\\$", "", " ".join(inline.split())).strip() + "$", match.end()
    return match[0], match.end()


def _is_price(between: str, after: str) -> bool:
    """Whether the text between two dollar signs is prose that follows a price, and not a formula."""
    plain = re.sub(r"\\[a-zA-Z]+(\{[^{}]*\})?", r"\\", between)
    prose = re.search(r"[a-zA-Z]{2} [a-zA-Z]{2}|[.?!]\s+[A-Z]", plain)
    if (prose and re.match(r"[\d.]", plain)) or re.search(r"<<[^<>]*=[^<>]*>>", plain):  # GSM8K's <<1+1=2>>
        return True
    if between[-1].isspace() and not between[0].isspace() and after.isalpha():  # $this and $that
        return True
    loose = between != between.strip() and (plain[0].isdigit() or not re.search(r"[\\^_]", plain))
    return not between.strip() or (loose and bool(re.search(r"[a-zA-Z]{3}|^[\d,.]+\s+[a-z]{2}", plain)))


def read_plain(source: str) -> list[Element]:
    """Plain text: every character is literal, and line breaks are kept."""
    blocks = []
    for paragraph in re.split(r"\n\s*\n", source.replace("\f", "\n\n").expandtabs(4)):
        lines = [line.rstrip() for line in paragraph.split("\n") if line.strip()]
        for start in range(0, len(lines), _MAX_PARAGRAPH_LINES):  # Bounds the memory that layout takes.
            inlines: list[Element] = []
            for line in lines[start : start + _MAX_PARAGRAPH_LINES]:
                inlines += [{"t": "LineBreak"}, {"t": "Str", "c": line}]
            blocks.append({"t": "Para", "c": inlines[1:]})
    return blocks


def read_raw(latex: LatexReader, losses: Losses, syntax: str, source: str) -> list[Element]:
    """Blocks for TeX or HTML inside Markdown. What is not plainly markup, such as `C:\\Users`, is text."""
    if syntax == "html" and (tag := _TAG.fullmatch(source.strip())):
        name = (tag[1] or "").lower()
        if name == "img":
            losses.add("image", source)
        return [{"t": "Para", "c": [{"t": "LineBreak"}]}] if name == "br" else []
    if syntax != "html":
        if DEFINITION.match(source):
            return []
        if re.match(r"\\(begin|text(bf|it|tt|rm|sc)?|emph|underline|(sub)*section\*?)\{", source):
            return latex.read(source)
        if re.match(r"\\(boxed|d?frac|sqrt)\{", source):
            return [{"t": "Para", "c": [{"t": "Math", "c": [{"t": "InlineMath"}, source]}]}]
    return read_plain(source)


def content(source: str) -> str:
    """The words that count towards `Report.kept`: no link targets, tags or comments."""
    source = re.sub(r"<!--.*?-->|(?<=\])\((?:https?:|[./#])[^()\s]*\)", " ", source, flags=re.DOTALL)
    return re.sub(r"<[^<>]*>", lambda match: " " if _TAG.fullmatch(match[0]) else match[0], source)
