"""Putting the page together."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from maple_core.errors import UsageError
from maple_core.terminal import byte_size, progress
from maple_data.dataset import Dataset
from maple_data.dataset.stored_vae import load_stored_vae
from maple_data.dataset.tables import escaped_name
from maple_data.preview.originals import Originals
from maple_data.preview.samples import Sample, choose, make_sample
from maple_data.preview.statistics import drops, histograms
from maple_data.vae.locate import PAGE_KIND

SAMPLES = 6
# A diffusers VAE takes a CPU about a minute to decode a page.
SLOW_SAMPLES = 2


@dataclass(frozen=True)
class Preview:
    """What was written. `pages` is the dataset's; `originals` of the `samples` are shown beside theirs."""

    out: str
    bytes: int
    pages: int
    samples: int
    originals: int


def show(
    dataset: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    samples: int | None = None,
    seed: int = 0,
    pdfs: Sequence[str | os.PathLike[str]] = (),
    passwords: Sequence[str] = (),
    device: str = "cpu",
) -> Preview:
    """Write the statistics, the reasons for drops and some sample pages to the HTML file `out`.

    `pdfs` are places to look for originals, besides those that builds on this machine read.
    """
    target = Path(out).expanduser()
    if target.is_dir() or target.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out {os.fspath(out)} must name an HTML file, such as preview.html.")
    if min(samples or 0, seed) < 0:
        raise UsageError("--samples and --seed must be 0 or more.")
    opened = Dataset(dataset)
    originals = Originals(opened, pdfs, passwords)
    target.parent.mkdir(parents=True, exist_ok=True)
    if samples is None:
        samples = SAMPLES if opened.manifest.vae.kind == PAGE_KIND or device != "cpu" else SLOW_SAMPLES
    shown = (
        _samples(opened, choose(opened, samples, seed), originals, device) if samples and len(opened) else []
    )

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,}".format, "bytes": byte_size}
    html = environment.get_template("page.html").render(
        # The page gets passed around, so it names the dataset and not where it is kept.
        name=escaped_name(os.path.normpath(opened.location).rpartition("/")[2]),
        manifest=opened.manifest,
        histograms=histograms(opened),
        drops=drops(opened),
        samples=shown,
    )
    size = target.write_bytes(html.encode())
    return Preview(str(target), size, len(opened), len(shown), sum(bool(sample.original) for sample in shown))


def _samples(dataset: Dataset, positions: list[int], originals: Originals, device: str) -> list[Sample]:
    if device != "cpu":
        dataset.vae = load_stored_vae(dataset.store, dataset.manifest.vae, device)
    pages, samples = [dataset[position] for position in positions], []
    with progress("Decoding", len(pages), "pages") as meter:
        for position, page, original in zip(positions, pages, originals.find(pages), strict=True):
            samples.append(make_sample(dataset, position, page, original))
            meter.advance()
    return samples
