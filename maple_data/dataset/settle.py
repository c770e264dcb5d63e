"""Temporary: this module has moved."""

# ruff: noqa
from maple_data.dataset.writing.resolve import FAILED, TRANSIENT as PASSING, choose_rows


class settle:
    def __init__(self, keys, deduplicate):
        self.stands = choose_rows(keys, deduplicate)[0]
