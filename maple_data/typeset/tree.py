"""The document tree, from which both the pages and the text are written.

It is pandoc's tree, reduced to what both can show. A node is a string, or a dict with its kind under "t"
and its children under "c". Whatever is left out is left out of this tree, and counted.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from maple_data.typeset.losses import Losses
from maple_data.typeset.pandoc import Element

Node = Any

_STYLES = {
    "Emph": "emph",
    "Strong": "strong",
    "Strikeout": "strike",
    "Underline": "underline",
    "Subscript": "sub",
    "Superscript": "super",
}
_QUOTES = {"SingleQuote": "‘’", "DoubleQuote": "“”"}
_ROMAN = (("c", 100), ("xc", 90), ("l", 50), ("xl", 40), ("x", 10), ("ix", 9), ("v", 5), ("iv", 4), ("i", 1))


def node(kind: str, children: Iterable[Node] = (), **attributes: Any) -> Node:
    return {"t": kind, "c": list(children), **attributes}


@dataclass
class TreeBuilder:
    """Turns pandoc's elements into nodes. `read_raw(syntax, source, is_block)` parses raw TeX and HTML."""

    read_raw: Callable[[str, str, bool], list[Element]]
    losses: Losses
    _notes: list[Node] = field(default_factory=list)
    _note_count: int = 0

    def document(self, elements: list[Element]) -> list[Node]:
        """Each footnote follows the block that cites it, on the pages as in the text."""
        blocks = []
        for element in elements:
            blocks += self._block(element)
            blocks += self._notes
            self._notes = []
        return blocks

    def _blocks(self, elements: Iterable[Element]) -> list[Node]:
        return [block for element in elements for block in self._block(element)]

    def _block(self, element: Element) -> list[Node]:
        kind, c = element["t"], element.get("c", [])
        if kind in ("Para", "Plain"):
            return self._paragraphs(c)
        if kind == "Header":
            return [node("heading", self._inlines(c[2]), level=max(c[0], 1))]
        if kind == "CodeBlock":
            return [node("listing", [c[1].expandtabs(4)])]
        if kind == "BlockQuote":
            return [node("quote", self._blocks(c))]
        if kind == "BulletList":
            return [node("item", self._blocks(item), marker="•") for item in c]
        if kind == "OrderedList":
            (start, style, delimiter), items = c
            return [
                node("item", self._blocks(item), marker=_list_marker(number, style["t"], delimiter["t"]))
                for number, item in enumerate(items, start)
            ]
        if kind == "DefinitionList":
            blocks = []
            for term, bodies in c:
                blocks += [node("para", self._inlines(term)), *self._blocks(chain.from_iterable(bodies))]
            return blocks
        if kind == "Table":
            return self._blocks(c[1][1]) + self._table(c)
        if kind == "Figure":
            return self._blocks(c[2]) + self._blocks(c[1][1])
        if kind == "Div":
            return self._blocks(c[1])
        if kind == "RawBlock":
            return self._blocks(self.read_raw(c[0], c[1], True))
        assert kind == "HorizontalRule", kind
        return [node("rule")]

    def _paragraphs(self, elements: list[Element]) -> list[Node]:
        """One paragraph, unless a macro that pandoc took for part of it turns out to be a heading."""
        blocks = [node("para")]
        for element in elements:
            if element["t"] != "RawInline":
                blocks[-1]["c"] += self._inline(element)
                continue
            syntax, source = element["c"]
            inner = self.read_raw(syntax, source, False)
            if inner and inner[0]["t"] == "Header":
                blocks += [*self._blocks(inner), node("para")]
            else:
                blocks[-1]["c"] += self._raw(inner, source)
        return blocks

    def _raw(self, elements: list[Element], source: str) -> list[Node]:
        inlines = self._flattened(elements)
        return [*inlines, " "] if inlines and source[-1:].isspace() else inlines

    def _table(self, table: list[Any]) -> list[Node]:
        _, _, _, head, bodies, foot = table
        rows, covered = [], dict[int, int]()  # Column -> the first row that no cell above reaches into.
        for y, row in enumerate([*head[1], *(r for body in bodies for r in body[2] + body[3]), *foot[1]]):
            cells: list[Node] = []
            for _, _, height, width, blocks in row[1]:
                while covered.get(len(cells), 0) > y:
                    cells.append(node("cell"))
                covered |= dict.fromkeys(range(len(cells), len(cells) + width), y + height)
                cells += [node("cell", self._flattened(blocks)), *(node("cell") for _ in range(width - 1))]
            if any(cell["c"] for cell in cells):
                rows.append(cells)
        columns = max(map(len, rows), default=0)
        padded = [node("row", row + [node("cell") for _ in range(columns - len(row))]) for row in rows]
        return [node("table", padded)] if rows else []

    def _flattened(self, elements: list[Element]) -> list[Node]:
        """Blocks as inlines, for places such as table cells."""
        return _as_inlines(self._blocks(elements))

    def _inlines(self, elements: list[Element]) -> list[Node]:
        return [inline for element in elements for inline in self._inline(element)]

    def _inline(self, element: Element) -> list[Node]:
        kind, c = element["t"], element.get("c", [])
        if kind == "Str":
            return [c]
        if kind in ("Space", "SoftBreak"):
            return [" "]
        if kind == "Math":
            return [node("math", tex=c[1], display=c[0]["t"] == "DisplayMath")]
        if kind in _STYLES:
            return [node(_STYLES[kind], self._inlines(c))]
        if kind == "LineBreak":
            return [node("break")]
        if kind == "Code":
            return [node("code", [c[1]])]
        if kind == "Quoted":
            return [_QUOTES[c[0]["t"]][0], *self._inlines(c[1]), _QUOTES[c[0]["t"]][1]]
        if kind == "Note":
            self._note_count += 1
            mark, position = f"[{self._note_count}]", len(self._notes)
            self._notes.insert(position, node("item", self._blocks(c), marker=mark))
            return [mark]
        if kind == "Image":
            self.losses.add("image", c[2][0])
            return [] if c[1] == [{"t": "Str", "c": "image"}] else self._inlines(c[1])
        if kind == "RawInline":
            return self._raw(self.read_raw(c[0], c[1], False), c[1])
        assert kind in ("Span", "Link", "Cite", "SmallCaps"), kind
        return self._inlines(c if kind == "SmallCaps" else c[1])


def _as_inlines(blocks: list[Node]) -> list[Node]:
    inlines: list[Node] = []
    for block in blocks:
        if block["t"] in ("para", "heading", "cell"):
            inlines += [" ", *block["c"]]
        elif block["t"] == "listing":
            inlines += [" ", node("code", block["c"])]
        else:
            inlines += [f" {block.get('marker', '')} ", *_as_inlines(block["c"])]
    return inlines[1:] if inlines[:1] == [" "] else inlines


def _list_marker(number: int, style: str, delimiter: str) -> str:
    label = str(number)
    if style.endswith("Alpha") and 1 <= number <= 26:
        label = chr(ord("a") + number - 1)
    elif style.endswith("Roman") and 1 <= number < 400:
        label = ""
        for letters, value in _ROMAN:
            times, number = divmod(number, value)
            label += letters * times
    label = label.upper() if style.startswith("Upper") else label
    return {"OneParen": f"{label})", "TwoParens": f"({label})"}.get(delimiter, f"{label}.")


def walk(nodes: list[Node]) -> Iterator[Node]:
    for item in nodes:
        yield item
        if not isinstance(item, str):
            yield from walk(item["c"])
