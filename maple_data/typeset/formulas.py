"""TeX formulas to layout trees, through pandoc's MathML.

Pandoc's own typst output is not used. It is code, it names symbols that typst rejects, and it misplaces
`\\!`, `\\substack` and nested alignments.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from maple_data.typeset import tex
from maple_data.typeset.latex_source import SWITCHES
from maple_data.typeset.mathml import Layout, from_mathml
from maple_data.typeset.pandoc import Pandoc

# Pandoc's closest equivalents of standard commands that it lacks. The text keeps the author's spelling.
_SYNONYMS = {
    name: synonym
    for synonym, names in {
        r"\text": "hbox textnormal textup textsc textmd intertext shortintertext",
        r"\textit": "emph textsl",
        r"\dfrac": "cfrac",
        r"\binom": "dbinom tbinom",
        r"\mathbf": "bold",
        r"\boxed": "fbox framebox",
        r"\phantom": "hphantom",
        r"\overparen": "overarc wideparen",
        r"\underset{\longrightarrow}{\lim}": "varinjlim",
        r"\underset{\longleftarrow}{\lim}": "varprojlim",
        r"\overline{\lim}": "varlimsup",
        r"\underline{\lim}": "varliminf",
        r"\operatorname{lcm}": "lcm",
        r"{}^\circ": "degree",
        r"\text{§}": "S",
        r"\text{¶}": "P",
        r"\$": "textdollar",
        r"\\": "cr newline",
        r"\,": "thinspace",
        r"\!": "negthinspace",
        "^": "textsuperscript",
        "": "smash mathclap mathllap mathrlap clap llap rlap vcenter ensuremath lefteqn shoveleft shoveright",
    }.items()
    for name in names.split()
}
_SWITCHES = {"rm": "mathrm", "bf": "mathbf", "it": "mathit", "cal": "mathcal", "sf": "mathsf", "tt": "mathtt"}
_ENVIRONMENTS = {"dcases": "cases", "tabular": "array", "subarray": "array", "displaymath": "equation"}
_ARROWS = {"mapsto", "hookrightarrow", "Rightarrow", "Leftarrow", "leftrightarrow", "twoheadrightarrow"}
_NESTED_FORMULA = r"(?<!\\)(\$.*?(?<!\\)\$)"


@dataclass
class Formula:
    tex: str
    """What the text shows."""
    layout: Layout | None = None
    """What the page shows, or None if it cannot be typeset."""
    undefined: Sequence[str] = ()


def clean(source: str) -> str:
    """`source` without what prints nothing, and with its tags as ordinary text, which pandoc would drop."""
    source = tex.replace_calls(source, r"\w*label|index|color|vspace|vphantom|cline", 1, lambda _: " ")
    source = tex.replace_calls(source, rf"(?!sf\b)(?:{SWITCHES.pattern})", 0, lambda _: " ")
    source = tex.replace_calls(source, "textcolor", 1, lambda _: "")
    source = tex.replace_calls(source, "tag", 1, lambda call: rf"\qquad\text{{({''.join(call.arguments)})}}")
    # After a number, a percent sign is far more often forgotten than a comment.
    source = tex.without_comments(re.sub(r"(?<=\d)( ?)%", r"\1\\%", source))
    return re.sub(r"(?<!\\)((?:\\\\)*)\\$", r"\1", " ".join(source.split())).strip()


def convert(pandoc: Pandoc, formulas: Sequence[tuple[str, bool]]) -> dict[tuple[str, bool], Formula]:
    """Convert each (cleaned TeX, is it displayed).

    A macro that nothing defines is shown as its name, `\\Hom{A}{B}` as Hom(A, B), in the text as well.
    """
    converted = {key: Formula(key[0]) for key in formulas}
    failed = _lay_out(pandoc, converted)
    undefined = _undefined(pandoc, {name for source, _ in failed for name in _names(source)})
    spelled = {}
    for source, display in failed:
        if names := sorted(undefined & _names(source)):
            spelled[source, display] = Formula(_spell_out(source, "|".join(names)), undefined=names)
    _lay_out(pandoc, spelled)
    return converted | spelled


def _lay_out(pandoc: Pandoc, formulas: dict[tuple[str, bool], Formula]) -> list[tuple[str, bool]]:
    """Set each formula's layout, and return the keys of those that pandoc cannot parse."""
    results = pandoc.mathml([(_for_pandoc(f.tex), display) for (_, display), f in formulas.items()])
    for formula, mathml in zip(formulas.values(), results, strict=True):
        formula.layout = from_mathml(mathml) if mathml else None
    return [key for key, mathml in zip(formulas, results, strict=True) if not mathml]


def _names(source: str) -> set[str]:
    return {name for name in re.findall(r"\\([a-zA-Z]+|.)", source) if name.isalpha() and name.isascii()}


def _undefined(pandoc: Pandoc, names: set[str]) -> set[str]:
    """Those of `names` that pandoc does not know. Commands such as `\\left` cannot be tested alone."""
    structural = (
        r"begin|end|left|right|middle|[bB]igg?[lrm]?|(no)?limits|not|hline|over|atop|hspace|multicolumn"
    )
    asked = sorted(name for name in names if not re.fullmatch(structural, name))
    results = pandoc.mathml([(_for_pandoc(f"{{x\\{name}{{a}}{{b}}}}"), False) for name in asked])
    return {name for name, mathml in zip(asked, results, strict=True) if not mathml}


def _spell_out(source: str, names: str) -> str:
    def in_text(call: tex.Call) -> str:
        # Text cannot hold an operator, so step out of it.
        pieces = re.split(_NESTED_FORMULA, "".join(call.arguments))
        pieces[::2] = [tex.replace_calls(piece, names, 9, lambda c: f"${spell(c)}$") for piece in pieces[::2]]
        pieces[1::2] = [_spell_out(piece, names) for piece in pieces[1::2]]
        return f"\\{call.name}{{{''.join(pieces)}}}"

    def spell(call: tex.Call) -> str:
        groups = [_spell_out(group, names) for group in (*call.arguments, *call.options) if group.strip()]
        return rf"\operatorname{{{call.name}}}" + (f"({', '.join(groups)})" if groups else "")

    def spell_grouped(call: tex.Call) -> str:
        return f"{{{spell(call)}}}" if call.arguments else spell(call)

    source = tex.replace_calls(source, "text(?:rm|it|bf)?|mbox|intertext", 1, in_text)
    # `\Z[x]` is a ring, not a macro with an option.
    source = re.sub(rf"\\({names})(\[[^\[\]]*\])(?!\{{)", r"\\\1 \2", source)
    return tex.replace_calls(source, names, 9, spell_grouped)


def _for_pandoc(source: str) -> str:
    """The same formula in the subset of TeX that pandoc reads."""
    source = re.sub(r"\\([a-zA-Z]+|.)", lambda m: _SYNONYMS.get(m[1], m[0]) or " ", source)
    source = re.sub(
        r"\\(begin|end)\{(\w+)\}", lambda m: f"\\{m[1]}{{{_ENVIRONMENTS.get(m[2], m[2])}}}", source
    )
    source = re.sub(r"(?<=\d)(\{,\}|,\\!\s*)(?=\d)", r"\\text{,}", source)
    source = re.sub(r"(\\begin\{array\}(?:\[\w\])?\s*)\{((?:[^{}]|\{[^{}]*\})*)\}", _column_spec, source)
    source = re.sub(r"\\hspace\*?\{(?![\d.]+(em|pt|in|cm)\})[^{}]*\}", r"\\ ", source)
    source = tex.replace_calls(source, "text|mbox", 1, _plain_text)
    source = tex.replace_calls(source, "multicolumn", 3, _multicolumn)
    source = tex.replace_calls(source, "|".join(f"x{name}" for name in _ARROWS), 1, _labelled_arrow)
    source = re.sub(r"\\displaystyle\s*(?=\\right\b|\}|$)", "", _expand_switches(source))
    # Pandoc slants `\mathbf`, and knows `\not` only before symbols.
    source = re.sub(r"\\mathbf(?:\s*\{([A-Za-z0-9]+)\}| ([A-Za-z0-9]))", r"\\textbf{\1\2}", source)
    source = re.sub(r"\\not\s*(\\operatorname\{\w+\})", r"\\cancel{\1}", source)
    outside = re.sub(r"\\begin\{.*\\end\{[^{}]*\}|\\substack\{.*\}|\\&", "", source)
    if "&" in outside or "\\\\" in outside:
        kind = "aligned" if "&" in outside else "gathered"
        return f"\\begin{{{kind}}}{source}\\end{{{kind}}}"
    return source


def _plain_text(call: tex.Call) -> str:
    """Pandoc takes no command inside a formula's text, so font changes there are dropped."""
    pieces = re.split(_NESTED_FORMULA, "".join(call.arguments))
    pieces[::2] = [
        tex.replace_calls(
            re.sub(r"\\[/@-]", "", piece), r"text(?:it|bf|rm|tt)?", 1, lambda c: "".join(c.arguments)
        )
        for piece in pieces[::2]
    ]
    return f"\\text{{{''.join(pieces)}}}"


def _column_spec(match: re.Match[str]) -> str:
    return match[1] + "{" + re.sub(r"@\{[^{}]*\}|\s", "", re.sub(r"p\{[^{}]*\}", "l", match[2])) + "}"


def _multicolumn(call: tex.Call) -> str:
    span = int(call.arguments[0]) if call.arguments and re.fullmatch(r"\d\d?", call.arguments[0]) else 1
    return "".join(call.arguments[2:]) + "&" * (span - 1)


def _labelled_arrow(call: tex.Call) -> str:
    arrow = rf"\overset{{{''.join(call.arguments)}}}{{\{call.name[1:]}}}"
    return rf"\underset{{{call.options[0]}}}{{{arrow}}}" if call.options else arrow


def _expand_switches(source: str) -> str:
    """Plain TeX's `{\\rm d}` and `{a \\over b}`, which act on their whole group, as commands."""
    if not re.search(r"\\(over|atop|rm|bf|it|cal|sf|tt)(?![a-zA-Z])", source):
        return source
    tokens = re.compile(r"\\[a-zA-Z]+|\\.|.", re.DOTALL)
    before, position = "", 0
    while match := tokens.match(source, position):
        token, position = match[0], match.end()
        if token == "{" and (end := tex.group_end(source, match.start())):
            token, position = f"{{{_expand_switches(source[position : end - 1])}}}", end
        elif token in (r"\over", r"\atop"):
            after = _expand_switches(source[position:])
            return (
                rf"\frac{{{before}}}{{{after}}}" if token == r"\over" else rf"\substack{{{before}\\{after}}}"
            )
        elif token[0] == "\\" and token[1:] in _SWITCHES:
            return rf"{before}\{_SWITCHES[token[1:]]}{{{_expand_switches(source[position:])}}}"
        before += token
    return before
