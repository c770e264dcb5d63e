"""Scanning TeX source: comments, commands with their arguments, and environments."""

import re
from collections.abc import Callable
from dataclasses import dataclass

VERBATIM = (
    r"\\begin\{(?P<verbatim>[vV]erbatim\*?|lstlisting|minted)\}(?s:.*?)\\end\{(?P=verbatim)\}"
    r"|\\verb\*?(?P<bar>[^a-zA-Z\s*]).*?(?P=bar)|\\(?:url|href)\{[^{}\n]*\}"
)
DIAGRAM = re.compile(
    r"\\begin\{(\w*picture|tikzcd|circuitikz|\w*tableau|prooftree|forest|xy|CD|asy|diagram)\*?\}"
    r"|\\(xymatrix|tikz|ydiagram|DisplayProof)\b"
)
_COMMENT = re.compile(
    rf"{VERBATIM}|(?P<comment>\\begin\{{comment\}}(?s:.*?)\\end\{{comment\}}|%.*(?:\n[ \t]*+(?!\n))?)"
    r"|\\[a-zA-Z]+(?P<ends_name>%.*\n[ \t]*+(?!\n))|\\."
)
_BRACKET = re.compile(r"\\.|[{}\]]|\n\s*\n", re.DOTALL)


@dataclass(frozen=True)
class Call:
    """A command such as `\\name*[option]{argument}`."""

    name: str
    options: tuple[str, ...]
    arguments: tuple[str, ...]
    end: int


def without_comments(source: str) -> str:
    def strip(match: re.Match[str]) -> str:
        if match["ends_name"]:
            return match[0].removesuffix(match["ends_name"]) + " "
        return "" if match["comment"] else match[0]

    return _COMMENT.sub(strip, source)


def group_end(source: str, start: int) -> int | None:
    """The position after the `{...}` or `[...]` that opens at `start`, or None if it does not close."""
    optional, depth = source[start] == "[", 0
    for match in _BRACKET.finditer(source, start):
        token = match[0]
        depth += (token == "{") - (token == "}")
        if depth == 0 and token == ("]" if optional else "}"):
            return match.end()
        if depth < 0 or (optional and token[0] == "\n"):
            break
    return None


def read_call(source: str, name: str, position: int, max_arguments: int = 9) -> Call:
    """Read up to `max_arguments` arguments from `position`, and the options before or among them."""
    options: list[str] = []
    arguments: list[str] = []
    position += source.startswith("*", position)
    while len(arguments) < max_arguments:
        start = position
        while max_arguments < 9 and source[start : start + 1].isspace():  # With a known count, skip spaces.
            start += 1
        if not source.startswith(("{", "["), start) or (end := group_end(source, start)) is None:
            break
        (arguments if source[start] == "{" else options).append(source[start + 1 : end - 1])
        position = end
    return Call(name, tuple(options), tuple(arguments), position)


def replace_calls(source: str, names: str, max_arguments: int, replace: Callable[[Call], str]) -> str:
    """Replace each command whose name matches the pattern `names`, along with its arguments."""
    pattern = re.compile(rf"{VERBATIM}|\\(?P<name>{names})(?![a-zA-Z])|\\.")
    pieces, done, position = [], 0, 0
    while match := pattern.search(source, position):
        position = match.end()
        if match["name"]:
            call = read_call(source, match["name"], position, max_arguments)
            pieces += [source[done : match.start()], replace(call)]
            done = position = call.end
    return "".join([*pieces, source[done:]])
