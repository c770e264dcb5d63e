"""One self-contained HTML page that shows what a dataset holds."""

from maple_data.preview.page import Preview, show

__all__ = ["Preview", "show"]
