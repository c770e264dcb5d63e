"""The pandoc of the pypandoc wheel, kept running and sandboxed. It is used only to parse."""

import json
import re
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from maple_core.children import Child, Limits

Element = dict[str, Any]
"""A node of pandoc's JSON syntax tree: its type is under "t" and its contents under "c"."""


class ParseError(Exception):
    """Pandoc cannot parse the text."""


def executable() -> Path:
    """The wheel's own pandoc, never another on the PATH: the sandbox needs a recent one."""
    return Path(str(distribution("pypandoc_binary").locate_file("pypandoc/files/pandoc")))


class Pandoc:
    def __init__(self, seconds: float) -> None:
        script = Path(__file__).with_name("pandoc.lua")
        # The heap limit ends a macro that expands without bound.
        self._child = Child([str(executable()), "+RTS", "-M2g", "-RTS", "lua", str(script)], Limits(seconds))

    def read(self, text: str, syntax: str) -> tuple[list[Element], int]:
        """The blocks of `text`, and how many files it tried to include."""
        reply = self._request(text=text, format=syntax)
        if "error" in reply["answer"]:
            raise ParseError(reply["answer"]["error"])
        refused = sum(entry["type"] == "CouldNotLoadIncludeFile" for entry in reply["log"] or ())
        return reply["answer"]["blocks"], refused

    def mathml(self, formulas: Sequence[tuple[str, bool]]) -> list[str | None]:
        """For each (TeX, is it displayed), a `<math>` element, or None if pandoc cannot parse it."""
        html = self._request(formulas=formulas)["answer"]["html"] if formulas else ""
        paragraphs = re.findall(r"<p>(.*?)</p>", html, re.DOTALL)
        return [paragraph if paragraph.startswith("<math") else None for paragraph in paragraphs]

    def close(self) -> None:
        self._child.close()

    def _request(self, **request: Any) -> Any:
        return json.loads(self._child.request(json.dumps(request).encode()))
