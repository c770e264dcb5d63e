"""The tree as training text: light Markdown with TeX mathematics, and no escapes that the page lacks."""

import re
import textwrap

from maple_data.typeset.tree import Node

_MARKS = {
    "emph": ("*", "*"),
    "strong": ("**", "**"),
    "strike": ("~~", "~~"),
    "underline": ("", ""),
    "code": ("`", "`"),
    "sub": ("_{", "}"),
    "super": ("^{", "}"),
}


def write_text(blocks: list[Node]) -> str:
    return "\n\n".join(_block(block) for block in blocks)


def _block(block: Node) -> str:
    kind, children = block["t"], block["c"]
    if kind == "para":
        return _inlines(children)
    if kind == "heading":
        return f"{'#' * block['level']} {_inlines(children)}"
    if kind == "listing":
        return f"```\n{children[0]}\n```"
    if kind == "quote":
        return textwrap.indent(write_text(children), "> ", lambda _: True)
    if kind == "item":
        marker = block["marker"].replace("•", "-")
        return f"{marker} {textwrap.indent(write_text(children), ' ' * (len(marker) + 1)).lstrip()}"
    if kind == "table":
        rows = [[" ".join(_inlines(cell["c"]).split()) for cell in row["c"]] for row in children]
        return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
    assert kind == "rule", kind
    return "---"


def _inlines(nodes: list[Node]) -> str:
    # The tree never holds a NUL, so one can mark where a displayed formula needs a line of its own.
    return re.sub(r"\s*\0[\s\0]*", "\n", "".join(map(_inline, nodes))).strip("\n")


def _inline(node: Node) -> str:
    if isinstance(node, str):
        return node
    if node["t"] == "math":
        return f"\0$${node['tex']}$$\0" if node["display"] else f"${node['tex']}$"
    if node["t"] == "break":
        return "\n"
    opening, closing = _MARKS[node["t"]]
    inner = "".join(map(_inline, node["c"]))
    return inner.replace(inner.strip(), opening + inner.strip() + closing, 1) if inner.strip() else inner
