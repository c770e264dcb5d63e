"""Typeset text as clean PDF pages, and write the same content as JSONL.

sources -> latex | markdown -> tree -> filtering (formulas, fonts) -> page and text -> folder
"""

from maple_data.typeset.report import Report
from maple_data.typeset.run import typeset

__all__ = ["Report", "typeset"]
