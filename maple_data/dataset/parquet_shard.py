"""Temporary: this module has moved."""

# ruff: noqa
from maple_data.dataset.format.fields import COLUMN_NAMES
