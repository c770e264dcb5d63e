"""Prepare LaTeX for pandoc: separate the definitions from the body, and expand theorems and references."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from maple_data.typeset import tex

DEFINITION = re.compile(
    r"\\(?:(?:new|renew|provide)command|DeclareRobustCommand|DeclareMathOperator|DeclarePairedDelimiter"
    r"|(?P<environment>(?:re)?newenvironment)|(?P<theorem>newtheorem)|(?P<plain>[gex]?def)|(?P<alias>let))"
    r"(?![a-zA-Z])\*?\s*(?:\{\s*(?P<braced>\\?[^{}\s]+)\s*\}|(?P<bare>\\[a-zA-Z@]+|\\.))"
)
INCLUDES = re.compile(
    r"\w*(input|include|import)|input(minted|from)|lstinputlisting|include(graphics|only|pdf|svg|standalone)"
    r"|subfile|bibliography|addbibresource"
)
SWITCHES = re.compile(
    r"tiny|small|[lL]arge|LARGE|[hH]uge|(script|footnote|normal)size|(rm|sf|tt)family|(bf|md)series|sf|sc"
    r"|(up|it|sl|sc)shape|normalfont|selectfont|centering|ragged(left|right)|(no)?indent|(small|med|big)skip"
    r"|[hv]fill?|(new|clear|cleardouble)page|protect|relax|sloppy|item|leavevmode|null|(math)?strut|qed(here)?"
    r"|(allow|no|display|page|nopage|line|good)break|unskip|xspace|nonumber|notag"
)
"""Commands that print nothing and take no argument, so a group that follows one is text."""
LAYOUT = re.compile(
    r"\w*label|\w*Hook|(make|print)?index|[hv](skip|space)|[hv]?phantom|(set|addto|new|(ref)?step)(counter|length)"
    r"|(page|thispage|bibliography|theorem)style|(hyper|caption)setup|make(title|atletter|atother)|appendix"
    r"|tableofcontents|listof(figures|tables)|phantomsection|(front|main|back)matter|documentclass|usepackage"
    r"|usetikzlibrary|tikzset|addcontentsline|mark(both|right)|nocite|(define)?color|[hc]line|fontsize"
    r"|(top|mid|bottom)?rule|numberwithin|allowdisplaybreaks|graphicspath|printbibliography"
)
"""Commands that print no words, and whose arguments are not text."""
_THEOREMS = {
    name: title
    for title, short in {
        "Theorem": "thm",
        "Lemma": "lem",
        "Proposition": "prop",
        "Corollary": "cor",
        "Definition": "defn dfn",
        "Example": "ex",
        "Exercise": "exer",
        "Problem": "prob",
        "Remark": "rem rmk",
        "Conjecture": "conj",
        "Axiom": "",
        "Claim": "",
        "Convention": "",
        "Hypothesis": "",
        "Situation": "",
    }.items()
    for name in (title.lower(), *short.split())
}
_PART = re.compile(rf"{tex.VERBATIM}|\\(?P<mark>documentclass|(?:begin|end)\s*\{{document\}})|\\.")
_LIST = re.compile(r"\\(begin|end)\{(?:compact|inpara|aspara)(item|enum|desc)\}")
_LISTS = {"item": "itemize", "enum": "enumerate", "desc": "itemize"}


@dataclass(frozen=True)
class LatexSource:
    body: str
    definitions: list[tuple[str, str]]
    """(name, source) of each macro or environment."""
    content: str
    """The words that count towards `Report.kept`: no comments, preamble, keys or layout."""


def prepare(source: str, preamble: str = "") -> LatexSource:
    """`preamble` supplies definitions, as the files that `source` would include do."""
    pieces = [piece for piece in _split_definitions(tex.without_comments(preamble)) if piece[0]]
    for is_preamble, part in _split_preambles(tex.without_comments(source)):
        pieces += [
            (n, _printed_by_preamble(text) if is_preamble and not n else text)
            for n, text in _split_definitions(part)
        ]
        pieces.append(("", "\n\n"))
    theorems = _THEOREMS | {
        name: "".join(tex.read_call(text, "", text.index("}") + 1, 1).arguments)
        for name, text in pieces
        if name and text.startswith("\\newtheorem") and "}" in text
    }
    # A definition made of LaTeX's internals changes the layout, and pandoc cannot follow it.
    pieces = [
        (name, re.sub(r"^\\new(?=command|environment)", r"\\renew", text) if name else text)
        for name, text in pieces
        if not (name and re.search(r"^\\newtheorem|\\[a-zA-Z]*@", text))
    ]
    definitions = [(name, text) for name, text in pieces if name]
    words = "".join(text for name, text in pieces if not name)
    # A name defined twice means different things in different places, so that definition stays in place.
    times = Counter(name for name, _ in definitions)
    body = "".join(text for name, text in pieces if times[name] != 1)
    content = tex.replace_calls(
        words, rf"{LAYOUT.pattern}|{INCLUDES.pattern}|(?!href|hyperref)\w*ref", 9, lambda _: " "
    )
    content = re.sub(r"\\href\{[^{}]*\}|\\hyperref\[[^\[\]]*\]", " ", content)
    return LatexSource(_expand(body, theorems), definitions, content)


def citation(call: tex.Call) -> str:
    """A citation or a reference that nothing resolves, as its key in brackets."""
    notes = [note for note in call.options if note.strip()] if "cite" in call.name else []
    key = re.sub(r"([_#&^$])", r"\\\1{}", call.arguments[-1]) if call.arguments else ""
    return "{[}" + ", ".join([key, *notes]) + "{]}"


def _split_preambles(source: str) -> Iterator[tuple[bool, str]]:
    """(is it a preamble, source) for each part of one document, or of several that were concatenated."""
    done, previous = 0, None
    for match in _PART.finditer(source):
        if mark := match["mark"]:
            opens = mark.startswith("begin") or (previous is None and mark == "documentclass")
            yield opens and previous in (None, "documentclass"), source[done : match.start()]
            done, previous = match.start() if mark == "documentclass" else match.end(), mark
    yield False, source[done:]


def _printed_by_preamble(preamble: str) -> str:
    """A preamble's title, author and date, and its includes, which must be counted as losses."""
    calls: list[tex.Call] = []

    def keep(call: tex.Call) -> str:
        calls.append(call)
        return ""

    tex.replace_calls(preamble, "title|author|date|input|include", 1, keep)
    return "".join(f"\\{call.name}{{{''.join(call.arguments)}}}\n\n" for call in calls)


def _split_definitions(source: str) -> Iterator[tuple[str, str]]:
    """`source` in order: each definition with the name that it defines, and the rest with no name."""
    pattern = re.compile(rf"{tex.VERBATIM}|{DEFINITION.pattern}|\\.")
    done = position = 0
    while match := pattern.search(source, position):
        position = match.end()
        if not (name := match["braced"] or match["bare"]):
            continue
        if match["alias"] or match["plain"]:
            tail = r"\s*=?\s*(\\[a-zA-Z@]+|\\?.)" if match["alias"] else r"[^{}\n]*"
            position += len(found[0]) if (found := re.compile(tail).match(source, position)) else 0
        if not match["alias"]:
            max_arguments = 2 if match["environment"] or "Paired" in match[0] else 1
            position = tex.read_call(source, name, position, max_arguments).end
        if match["theorem"] and source.startswith("[", position):
            position = tex.group_end(source, position) or position
        yield "", source[done : match.start()]
        yield name, source[match.start() : position]
        done = position
    yield "", source[done:]


def _split_at_intertext(match: re.Match[str]) -> str:
    """An alignment with its `\\intertext` as prose between two alignments, where it can break into lines."""
    opening, closing = f"\\begin{{{match[1]}}}", f"\\end{{{match[1]}}}"
    return tex.replace_calls(
        match[0], "(?:short)?intertext", 1, lambda call: f"{closing} {''.join(call.arguments)} {opening}"
    )


def _expand(body: str, theorems: dict[str, str]) -> str:
    """Spell out what pandoc would drop or keep as metadata: theorems, references, titles, item labels."""
    numbers: dict[str, int] = {}
    count = 0

    def environment(match: re.Match[str]) -> str:
        nonlocal count
        name = (match["name"] or "").rstrip("*")
        if name not in theorems and name not in ("abstract", "proof"):
            return match[0]
        if match["side"] == "end":
            return " ∎\n\n" if name == "proof" else "\n\n"
        title = theorems.get(name) or name.title()
        if name in theorems and not match["name"].endswith("*"):
            count += 1
            title, numbers[match["key"]] = f"{title} {count}", count
        note = f" ({match['note']})" if match["note"] else ""
        return f"\n\n\\{'emph' if name == 'proof' else 'textbf'}{{{title}{note}.}} "

    def reference(call: tex.Call) -> str:
        key = call.arguments[-1] if call.arguments else ""
        return str(numbers[key]) if key in numbers else citation(call)

    def title(call: tex.Call) -> str:
        return f"\n\n\\{'chapter' if call.name == 'title' else 'textrm'}{{{''.join(call.arguments)}}}\n\n"

    body = re.sub(
        rf"{tex.VERBATIM}|\\(?P<side>begin|end)\s*\{{(?P<name>[^{{}}]*)\}}"
        r"(?:(?<=\})[ \t]*\[(?P<note>(?:[^\[\]{}]|\{[^{}]*\}|\[[^\[\]]*\])*+)\])?"
        r"(?=(?:\s*\\\w*label\{(?P<key>[^{}]*)\})?)",
        environment,
        _LIST.sub(lambda match: f"\\{match[1]}{{{_LISTS[match[2]]}}}", body),
    )
    body = tex.replace_calls(body, r"(?:eq|auto|page|[cC])?ref|(?:paren|text|auto)?cite[a-z]*", 1, reference)
    body = tex.replace_calls(body, "title|author|date", 1, title)
    body = re.sub(r"\\begin\{((?:align|gather)\*?)\}(?s:.*?)\\end\{\1\}", _split_at_intertext, body)
    body = re.sub(r"\\(begin|end)\{description\}", r"\\\1{itemize}", body)
    return re.sub(
        rf"{tex.VERBATIM}|\\item\s*\[(?P<label>[^\[\]]*)\]",
        lambda match: f"\\item \\textbf{{{match['label']}}} " if match["label"] else match[0],
        body,
    )
