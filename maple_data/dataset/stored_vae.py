"""Temporary: this module has moved."""

# ruff: noqa
from maple_data.dataset.format.stored_vae import *
