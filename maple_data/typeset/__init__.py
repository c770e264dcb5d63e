"""Text set twice from one filtered tree: as clean PDF pages, and as JSONL with the same content.

sources -> latex | markdown -> tree (with formulas and fonts) -> page and text -> folder
"""

from maple_data.typeset.report import Report
from maple_data.typeset.run import typeset

__all__ = ["Report", "typeset"]
