"""Pandoc's MathML as the layout tree that page.typ draws."""

import unicodedata
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

Layout = dict[str, Any]
"""Its kind is under "t", its children under "c", and the characters that it prints under "s"."""

_MAX_DEPTH = 40  # Typst allows 80 nested calls, and the document's own structure takes some.
_FUNCTION_APPLICATION = "\u2061"
_INVISIBLE = str.maketrans("", "", "\u2061\u2062\u2063\u2064")
_FENCES = str.maketrans("∣∥", "|‖")  # The relations do not stretch.
_SPANNING = {
    ("mover", "¯"): "overline",
    ("mover", "⏞"): "overbrace",
    ("mover", "⎴"): "overbracket",
    ("mover", "⏜"): "overparen",
    ("munder", "_"): "underline",
    ("munder", "\u0332"): "underline",
    ("munder", "⏟"): "underbrace",
    ("munder", "⎵"): "underbracket",
}
_SCRIPTS = {
    "msub": ["br"],
    "msup": ["tr"],
    "msubsup": ["br", "tr"],
    "munder": ["b"],
    "mover": ["t"],
    "munderover": ["b", "t"],
}
_PLAIN = {"msqrt": "sqrt", "mphantom": "phantom"}


def from_mathml(source: str) -> Layout | None:
    """None if the formula holds something that the page cannot show."""
    try:
        root = ElementTree.fromstring(source.replace(' xmlns="http://www.w3.org/1998/Math/MathML"', ""))
        return _layout(root[0][0], 0)  # <math><semantics>formula, annotation
    except (ElementTree.ParseError, ValueError):
        return None


def characters(layout: Layout) -> Iterator[str]:
    """The characters that the formula prints, in order."""
    yield from layout.get("s", "")
    for child in layout.get("c", ()):
        yield from characters(child)


def _layout(element: ElementTree.Element, depth: int) -> Layout:
    if depth > _MAX_DEPTH:
        raise ValueError("nested too deeply")
    tag = element.tag
    if tag in ("mi", "mn", "mo", "mtext", "ms"):
        return _token(element)
    if tag == "mspace":
        return {"t": "space", "em": float(element.get("width", "0").removesuffix("em"))}
    if tag == "mrow" and len(element) == 2 and element[1].text == _FUNCTION_APPLICATION and element[0].text:
        return {"t": "op", "s": element[0].text}
    children = [_layout(child, depth + 1) for child in element]
    if tag in _SCRIPTS:
        return _scripted(element, children)
    if tag == "mfrac":
        return {"t": "stack" if element.get("linethickness") == "0" else "frac", "c": children}
    if tag == "mroot":
        return {"t": "root", "c": children}
    if tag == "mtable":
        cells = list(element.iterfind("mtr/mtd"))
        aligned = any("padding" in cell.get("style", "") for cell in cells)
        left = all(cell.get("columnalign") == "left" for cell in cells)
        return {"t": "aligned" if aligned else "table", "c": children, "left": left}
    if tag == "mtr":
        return {"t": "cells", "c": children}
    row = _row(element, children)
    if tag == "menclose":
        return {"t": "boxed" if element.get("notation") == "box" else "cancel", "c": [row]}
    if tag == "mstyle" and "displaystyle" in element.attrib:
        return {"t": "display" if element.get("displaystyle") == "true" else "inline", "c": [row]}
    if tag in _PLAIN:
        return {"t": _PLAIN[tag], "c": [row]}
    if tag in ("mrow", "mtd", "mstyle", "mpadded"):
        return row
    raise ValueError(f"<{tag}> is not supported")


def _token(element: ElementTree.Element) -> Layout:
    text = (element.text or "").translate(_INVISIBLE)
    if element.tag == "mtext":
        return {"t": "text", "s": text.strip(" ") or text}  # Pandoc puts an <mspace> at each such end too.
    if len(text) != 1:
        if len(text) == 2 and text[1] == "\u0338":
            return {"t": "not", "s": text[0]}
        return {"t": "op" if element.tag != "mn" and text.isalpha() else "text", "s": text}
    if size := element.get("minsize"):
        return {"t": "big", "s": text, "em": float(size.removesuffix("%")) / 100}
    if element.get("stretchy") == "true" and element.get("form") == "infix":
        return {"t": "middle", "s": text}
    if text in "…⋯/" or (text in "|∥‖" and element.get("form")):  # TeX leaves no space round these.
        return {"t": "ordinary", "s": text}
    upright = element.get("mathvariant") == "normal" and text.isalpha()
    return {"t": "upright" if upright else "symbol", "s": text}


def _row(element: ElementTree.Element, children: list[Layout]) -> Layout:
    stretchy = [
        len(element) > 1 and end.get("stretchy") == "true" and not end.get("minsize")
        for end in (element[:1] + element[-1:])
    ]
    if any(stretchy):
        # Typst stretches whatever stands at either end, so a missing fence is an empty one.
        ends = [
            {"t": "symbol", "s": child["s"].translate(_FENCES)} if is_fence and child.get("s") else None
            for child, is_fence in zip((children[0], children[-1]), stretchy, strict=True)
        ]
        inner = children[bool(ends[0]) : len(children) - bool(ends[1])]
        empty = {"t": "space", "em": 0.05}
        return {"t": "fenced", "c": [ends[0] or empty, *inner, ends[1] or empty]}
    return children[0] if len(children) == 1 else {"t": "row", "c": children}


def _scripted(element: ElementTree.Element, children: list[Layout]) -> Layout:
    base, mark = children[0], element[1].text or ""
    if spanning := _SPANNING.get((element.tag, mark)):
        return {"t": spanning, "c": [base]}
    if element.tag == "mover" and element[1].get("accent") == "true" and len(mark) == 1:
        return {"t": "accent", "c": [base], "mark": "\u0304" if mark == "‾" else mark}
    if element.tag.startswith(("munder", "mover")):
        arrow = len(base.get("s", "")) == 1 and "ARROW" in unicodedata.name(base["s"], "")
        children = [{"t": "arrow" if arrow else "limits", "c": [base]}, *children[1:]]
    return {"t": "attach", "c": children, "at": _SCRIPTS[element.tag]}
