"""From PDFs to a dataset, on Ray: `build(BuildConfig(pdfs="dir/"))`."""

from maple_data.build.driver import BuildReport, build
from maple_data.build.estimate import Estimate, estimate
from maple_data.config import BuildConfig

__all__ = ["BuildConfig", "BuildReport", "Estimate", "build", "estimate"]
