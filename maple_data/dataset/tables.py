"""Temporary: this module has moved."""

# ruff: noqa
from maple_core.files import escaped_name
from maple_data.dataset.format.tables import *

PASSING_FAILURES = TRANSIENT_FAILURES
