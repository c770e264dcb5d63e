"""LaTeX to pandoc's tree, keeping what pandoc alone would lose.

Pandoc stops at the first `\\end{document}`, gives up on a whole file for one bad brace, and drops the
commands that it does not know along with their arguments.
"""

import functools
import re

from maple_data.typeset import tex
from maple_data.typeset.latex_source import DEFINITION, INCLUDES, LAYOUT, SWITCHES, citation
from maple_data.typeset.losses import Losses
from maple_data.typeset.pandoc import Element, Pandoc, ParseError

_SYNTAX = "latex+raw_tex-auto_identifiers"
_NESTING = re.compile(rf"{tex.VERBATIM}|\\(?P<side>begin|end)\s*\{{(?P<name>[^{{}}]*)\}}|\\.|[{{}}]|\n\s*\n")
_ENVIRONMENT = re.compile(r"\\begin\s*\{([^{}]*)\}(.*)\\end\s*\{\1\}\s*", re.DOTALL)
_BOXES = re.compile(r"\w*box|multicolumn|multirow|centerline|marginpar")
GAP: Element = {"t": "Str", "c": "[…]"}
"""The placeholder for something that could not be typeset."""


class LatexReader:
    """Reads one document's body, and the fragments of it that pandoc returns as raw TeX."""

    def __init__(self, pandoc: Pandoc, definitions: list[tuple[str, str]], losses: Losses) -> None:
        self._pandoc, self._losses = pandoc, losses
        self._definitions = definitions
        self._usable = functools.cache(self._parses)

    def _parses(self, source: str) -> bool:
        try:
            self._pandoc.read(source, _SYNTAX)
        except ParseError:
            return False
        return True

    def read(self, source: str) -> list[Element]:
        """Parse `source` into blocks. A passage that does not parse loses only its own paragraph."""
        if not source.strip():
            return []
        for attempt in dict.fromkeys([source, _balanced(source)]):
            try:
                blocks, refused = self._pandoc.read(self.definitions_for(attempt) + attempt, _SYNTAX)
            except ParseError:
                continue
            for _ in range(refused):
                self._losses.add("included_file", "a file named in a listing")
            return blocks
        if halves := _split_in_two(source):
            return self.read(halves[0]) + self.read(halves[1])
        self._losses.add("passage", source)
        return [{"t": "Para", "c": [GAP]}]

    def definitions_for(self, source: str) -> str:
        """The definitions that `source` uses, directly or through each other."""
        used: set[str] = set()
        while found := {n for n, _ in self._definitions if n not in used and n in source}:
            used |= found
            source = "".join(text for name, text in self._definitions if name in found)
        return "".join(f"{text}\n" for name, text in self._definitions if name in used and self._usable(text))

    def read_raw(self, source: str, block: bool) -> list[Element]:
        """Blocks for a command or an environment that pandoc does not know."""
        source = source.strip()
        if tex.DIAGRAM.match(source):
            self._losses.add("diagram", source)
            return [{"t": "Para", "c": [GAP]}]
        if environment := _ENVIRONMENT.fullmatch(source):
            # A short first option places a float; a column count is no content either.
            return self.read(re.sub(r"^\s*(\[[htbpH!]*\]|\{\d\})", "", environment[2]))
        command = re.match(r"\\([a-zA-Z@]+)\s*", source)
        if command is None or DEFINITION.match(source) or LAYOUT.fullmatch(command[1]):
            return []
        if SWITCHES.fullmatch(command[1]):
            return self.read(re.sub(r"^\[\d\]", "", source[command.end() :]))
        call = tex.read_call(source, command[1], command.end())
        name, last = call.name, call.arguments[-1] if call.arguments else ""
        rest = source[call.end :]
        if INCLUDES.fullmatch(name):
            self._losses.add("included_file", source)
            return []
        if last and re.fullmatch(r"\w*(ref|refs|cite\w*)", name):
            return self.read(citation(call) + rest)
        if last and (heading := re.search(r"(chapter|(sub)*section)$", name)):
            return self.read(f"\\{heading[1]}{{{last}}}{rest}")
        if last and _BOXES.fullmatch(name):
            return self.read(last + rest)
        if not call.options and self._pandoc.mathml([(source, False)])[0]:
            return [{"t": "Para", "c": [{"t": "Math", "c": [{"t": "InlineMath"}, source]}]}]
        self._losses.add("undefined_macro", f"\\{name}")
        words = " ".join(f"{{{group}}}" for group in (*call.options, *call.arguments) if group.strip())
        # Without arguments, a macro in a sentence stands for a word; one on its own, for layout.
        return self.read(f"{words or ('' if block else name)} {rest}")


def _balanced(source: str) -> str:
    """`source` without the braces, `\\begin`s and `\\end`s that have no match."""
    stack: list[re.Match[str]] = []
    stray: list[re.Match[str]] = []
    for match in _NESTING.finditer(source):
        if match[0] == "{" or match["side"] == "begin":
            stack.append(match)
        elif match[0] == "}" or match["side"] == "end":
            partner = next(
                (i for i in reversed(range(len(stack))) if stack[i]["name"] == match["name"]), None
            )
            if partner is None:
                stray.append(match)
            else:
                stray += stack[partner + 1 :]
                del stack[partner:]
    for match in sorted(stray + stack, key=lambda match: -match.start()):
        source = source[: match.start()] + " " + source[match.end() :]
    return source


def _split_in_two(source: str) -> tuple[str, str] | None:
    """`source` cut at the least nested blank line that is nearest to its middle."""
    source, depth, cuts = _balanced(source).strip(), 0, []
    for match in _NESTING.finditer(source):
        depth += (match[0] == "{" or match["side"] == "begin") - (match[0] == "}" or match["side"] == "end")
        if match[0].isspace():
            cuts.append((depth, abs(match.start() - len(source) // 2), match.start()))
    if not cuts:
        return None
    cut = min(cuts)[2]
    return source[:cut], source[cut:]
