"""Temporary: this module has moved."""

# ruff: noqa
from maple_data.dataset.layout import WORK
from maple_data.dataset.storage import *
