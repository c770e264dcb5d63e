"""`maple-data build` beside bare rendering and beside a plain Ray Data script, on the same cores.

python -m benchmarks.build_speed --pdfs DIR
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pymupdf

from benchmarks.measuring import corpus_folder, machine, measure, measure_build, print_table

CORES = os.cpu_count() or 1


def page_counts(folder: Path) -> dict[Path, int]:
    return {path: pymupdf.open(path).page_count for path in sorted(folder.glob("*.pdf"))}


def page_ranges(folder: Path) -> list[dict[str, Any]]:
    return [
        {"path": str(path), "start": start, "stop": min(start + 64, count)}
        for path, count in page_counts(folder).items()
        for start in range(0, count, 64)
    ]


def render_only(job: dict[str, Any]) -> int:
    from maple_data.pages.render import fitted_size

    for page in pymupdf.open(job["path"]).pages(job["start"], job["stop"]):
        scale = fitted_size(page.rect.width, page.rect.height)[0] / page.rect.width
        page.get_pixmap(matrix=pymupdf.Matrix(scale, scale))
        page.get_text()
    return int(job["stop"] - job["start"])


def ceiling(folder: Path) -> int:
    with multiprocessing.Pool(CORES) as pool:
        return sum(pool.imap_unordered(render_only, page_ranges(folder)))


class EncodeEveryCell:
    """Rendering and encoding share an actor: as two stages they would starve each other on few cores."""

    def __init__(self) -> None:
        from maple_data.vae import load_vae

        self.vae = load_vae("page")

    def __call__(self, jobs: dict[str, Any]) -> Iterator[dict[str, Any]]:
        from maple_data.pages.render import render_page

        for path, start, stop in zip(jobs["path"], jobs["start"], jobs["stop"], strict=True):
            for page in pymupdf.open(str(path)).pages(int(start), int(stop)):
                pixels = render_page(page).pixels
                latents = self.vae.encode(pixels, np.ones(np.array(pixels.shape[:2]) // self.vae.cell, bool))
                yield {
                    "path": [path],
                    "number": [page.number],
                    "text": [page.get_text()],
                    "latents": [latents.tobytes()],
                }


def plain_script(folder: Path, out: Path) -> int:
    from maple_data.build.cluster import connect

    # The build's own object store is sized for receipts, and Ray Data passes latents through it.
    with connect(None, "cpu", object_store_bytes=4 * 2**30):
        import ray.data

        ray.data.DataContext.get_current().enable_progress_bars = False
        jobs = page_ranges(folder)
        pages = ray.data.from_items(jobs, override_num_blocks=len(jobs)).map_batches(
            EncodeEveryCell,
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=CORES),
            num_cpus=0.5,  # Leaves room for the tasks that write.
        )
        pages.write_parquet(str(out))
    import pyarrow.dataset

    return int(pyarrow.dataset.dataset(out).count_rows())


def random_reads(location: Path) -> float:
    from maple_data import open_dataset

    dataset = open_dataset(location)
    order = random.Random(0).choices(range(len(dataset)), k=2000)
    start = time.perf_counter()
    for position in order:
        dataset[position]
    return len(order) / (time.perf_counter() - start)


def compare(folder: Path, scratch: Path) -> None:
    def peer(name: str) -> tuple[float, int]:
        run = measure(
            ["-m", "benchmarks.build_speed", "--pdfs", folder, "--peer", name, "--out", scratch / name]
        )
        return run.seconds, run.result["pages"]

    bare, plain = peer("ceiling"), peer("plain")
    shutil.rmtree(scratch / "plain")
    ours = measure_build(folder, scratch / "zarr")
    parquet = measure_build(folder, scratch / "hf", "--format", "hf")
    pages = ours.result["pages"]
    if not bare[1] == plain[1] == pages:
        raise SystemExit(
            f"The three saw {bare[1]}, {plain[1]} and {pages} pages, so they cannot be compared."
        )
    times = {
        "(a) PyMuPDF rendering and text, in a process pool": bare[0],
        "(b) Ray Data, the same VAE on every cell": plain[0],
        "(c) `maple-data build`, whole process": ours.seconds,
        "(c) less the start of Ray and the workers": ours.seconds - ours.result["startup_seconds"],
        "(c) with `--format hf`, whole process": parquet.seconds,
    }
    print(f"{machine()}; {pages:,} pages\n")
    print_table(
        ["", "Seconds", "Pages/s", "Of (a)", "Of (b)"],
        [
            [name, f"{s:.1f}", f"{pages / s:.0f}", f"{bare[0] / s:.2f}", f"{plain[0] / s:.2f}"]
            for name, s in times.items()
        ],
    )

    counts = page_counts(folder)
    by_length = sorted(counts, key=counts.__getitem__)
    (scratch / "small").mkdir()
    for path in by_length[:10]:
        shutil.copy(path, scratch / "small")
    small, long = (
        measure_build(scratch / "small", scratch / "ten"),
        measure_build(by_length[-1], scratch / "long"),
    )
    shutil.copy(by_length[10], scratch / "small")
    added = measure_build(scratch / "small", scratch / "ten", interval=0.02)
    shares = " and ".join(f"{seconds / long.seconds:.0%}" for seconds in long.worker_cpu_seconds)
    print_table(
        ["", "Measured"],
        [
            [f"Ten small PDFs ({small.result['pages']} pages)", f"{small.seconds:.1f} s"],
            [
                f"Adding one file of {added.result['new_pages']} pages to those",
                f"{added.seconds:.1f} s, {added.cpu_seconds:.1f} CPU-seconds in all processes",
            ],
            [
                f"One file of {long.result['pages']:,} pages",
                f"{long.seconds:.1f} s, workers busy {shares} of it",
            ],
            ["The same command again", f"{measure_build(folder, scratch / 'zarr').seconds:.1f} s"],
            ["Peak memory of a worker with its renderer", f"{max(ours.worker_mb, parquet.worker_mb):.0f} MB"],
            ["Peak memory of the driver", f"{ours.driver_mb:.0f} MB"],
            ["Stored size of a page", f"{ours.result['bytes'] / ours.result['written'] / 1000:.0f} kB"],
            *(
                [f"Random pages a second on one core, {name}", f"{random_reads(scratch / name):,.0f}"]
                for name in ("zarr", "hf")
            ),
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pdfs", type=Path, default=corpus_folder(), required=corpus_folder() is None)
    parser.add_argument("--peer", choices=["ceiling", "plain"], help="Run only this peer.")
    parser.add_argument("--out", type=Path, help="Where the plain script writes.")
    arguments = parser.parse_args()
    if arguments.peer:
        pages = (
            ceiling(arguments.pdfs)
            if arguments.peer == "ceiling"
            else plain_script(arguments.pdfs, arguments.out)
        )
        print(json.dumps({"pages": pages}))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(arguments.pdfs, Path(scratch))


if __name__ == "__main__":
    main()
