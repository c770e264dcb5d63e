"""Convert the tree's formulas, and remove and count whatever the page cannot show."""

import re
import unicodedata

from maple_data.typeset import formulas, tex
from maple_data.typeset.latex import GAP
from maple_data.typeset.losses import Losses
from maple_data.typeset.mathml import characters
from maple_data.typeset.page import PageCompiler
from maple_data.typeset.pandoc import Pandoc
from maple_data.typeset.tree import Node, walk


def filter_tree(blocks: list[Node], pandoc: Pandoc, compiler: PageCompiler, losses: Losses) -> list[Node]:
    """`blocks` with nothing left in them that the page cannot show."""
    maths = [item for item in walk(blocks) if not isinstance(item, str) and item["t"] == "math"]
    for item in maths:
        item["tex"] = formulas.clean(item["tex"])
    keys = [(m["tex"], m["display"]) for m in maths if m["tex"] and not tex.DIAGRAM.search(m["tex"])]
    converted = formulas.convert(pandoc, keys)
    printed = {
        c for item in walk(blocks) if isinstance(item, str) for c in unicodedata.normalize("NFC", item)
    }
    printed.update(c for formula in converted.values() if formula.layout for c in characters(formula.layout))
    absent = compiler.missing(printed)
    replacements = {ord(c): " " if c.isspace() else "" for c in absent}

    def filter_formula(item: Node) -> Node:
        if not item["tex"]:
            return ""
        formula = converted.get((item["tex"], item["display"]))
        if formula is None or formula.layout is None or absent.intersection(characters(formula.layout)):
            losses.add("formula" if formula else "diagram", item["tex"])
            return f" {GAP['c']} " if item["display"] else GAP["c"]
        for name in formula.undefined:
            losses.add("undefined_macro", f"\\{name}")
        return {**item, "tex": formula.tex, "layout": formula.layout}

    def filter_text(text: str) -> str:
        text = unicodedata.normalize("NFC", text)
        for character in filter(absent.__contains__, text):
            losses.add("glyph", f"U+{ord(character):04X}")
        return text.translate(replacements)

    def filtered(nodes: list[Node], trim: bool) -> list[Node]:
        result: list[Node] = []
        for item in nodes:
            if isinstance(item, str):
                item = filter_text(item)
            elif item["t"] == "math":
                item = filter_formula(item)
            else:
                item = {**item, "c": filtered(item["c"], item["t"] in ("para", "heading", "cell"))}
                if not item["c"] and item["t"] not in ("break", "rule", "cell", "item"):
                    continue
            _append(result, item)
        return _strip_ends(result) if trim else result

    return filtered(blocks, False)


def _append(nodes: list[Node], item: Node) -> None:
    """Append `item`, joining adjacent strings without doubling the space between them."""
    if not isinstance(item, str):
        nodes.append(item)
    elif nodes and not isinstance(nodes[-1], str) and nodes[-1].get("display"):
        nodes += filter(None, [item.lstrip()])
    elif nodes and isinstance(nodes[-1], str):
        nodes[-1] += item.lstrip(" ") if nodes[-1].endswith(" ") else item
    elif item:
        nodes.append(item)


def _strip_ends(inlines: list[Node]) -> list[Node]:
    """Without line breaks and stray spaces at either end. Two or more leading spaces are an indent."""
    for end, stray in ((0, r"^ (?! )|^\s+$"), (-1, r"\s+$")):
        while inlines:
            if isinstance(inlines[end], str):
                inlines[end] = re.sub(stray, "", inlines[end])
            if inlines[end] and (isinstance(inlines[end], str) or inlines[end]["t"] != "break"):
                break
            del inlines[end]
    return inlines
