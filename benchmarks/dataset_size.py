"""Bytes for each token, and random reads on one core, in both containers with and without rounding.

python -m benchmarks.dataset_size [--pdfs FOLDER | --dataset LOSSLESS_DATASET]
"""

import argparse
import random
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import zarr

from benchmarks.measuring import corpus_folder, machine, measure_build, print_table
from maple_data.dataset import Dataset, convert, open_dataset
from maple_data.dataset.format.fields import stored_fields
from maple_data.dataset.format.zarr_shard import encode_zarr

READS = 2000


def rate(read: Callable[[int], Any], pages: int, count: int) -> float:
    """Random reads for each second of this process's CPU time, with the shards already open."""
    order = random.Random(0).choices(range(pages), k=count)
    for position in order:
        read(position)
    start = time.process_time()
    for position in order:
        read(position)
    return count / (time.process_time() - start)


def library_reader(dataset: Dataset) -> Callable[[int], Any]:
    """Reads the same fields as `dataset[n]` through zarr or pyarrow alone, and checks nothing."""
    index, fields = dataset.index, [field for field in stored_fields(dataset.manifest) if not field.derived]
    paths = [Path(dataset.location, shard.files[-1].name) for shard in dataset.shards()]
    if dataset.manifest.format == "hf":
        files, names = [pq.ParquetFile(path, pre_buffer=False) for path in paths], [f.name for f in fields]
        return lambda n: files[index.shard[n]].read_row_group(int(index.row[n]), names, use_threads=False)
    groups: list[Any] = [zarr.open_group(path.parent, mode="r") for path in paths]
    arrays = [[(g[f.name], g.attrs["offsets"][f.offsets]) for f in fields if f.offsets] for g in groups]
    return lambda n: [a[ends[index.row[n]] : ends[index.row[n] + 1]] for a, ends in arrays[index.shard[n]]]


def compare_writers(dataset: Dataset) -> None:
    """Encode one zarr shard's arrays with our writer, and with zarr and the same chunks and codecs."""
    shard = max(dataset.shards(), key=lambda shard: shard.rows)
    pages, group = dataset.read_shard(shard), Path(dataset.location, shard.files[-1].name).parent
    arrays = [(array, np.asarray(array[:])) for _, array in zarr.open_group(group, mode="r").arrays()]
    start = time.process_time()
    list(encode_zarr(pages, dataset.manifest))
    middle = time.process_time()
    for array, values in arrays:
        zarr.Array.from_dict(zarr.storage.StorePath(zarr.storage.MemoryStore()), array.metadata.to_dict())[
            :
        ] = values
    ours, theirs = (1000 * seconds / len(pages) for seconds in (middle - start, time.process_time() - middle))
    print(f"Encoding a page for a zarr shard takes {ours:.1f} ms of CPU, and {theirs:.1f} ms through zarr.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pdfs", type=Path, default=corpus_folder())
    parser.add_argument("--dataset", type=Path, help="Skip the builds, and round this dataset's latents.")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Numcodecs codecs")
    with tempfile.TemporaryDirectory() as name:
        scratch, rows = Path(name), []
        for latents, flags in {"rounded": [], "lossless": ["--lossless"]}.items():
            if arguments.dataset:
                convert(arguments.dataset, scratch / f"{latents}-zarr", "zarr", round_latents=not flags)
            else:
                measure_build(arguments.pdfs, scratch / f"{latents}-zarr", *flags)
            convert(scratch / f"{latents}-zarr", scratch / f"{latents}-hf", "hf")
            for format in ("zarr", "hf"):
                dataset = open_dataset(scratch / f"{latents}-{format}")
                size = sum(
                    path.stat().st_size for path in Path(dataset.location).rglob("*") if path.is_file()
                )
                summary = dataset.manifest.summary
                ours = rate(dataset.__getitem__, len(dataset), READS)
                theirs = rate(library_reader(dataset), len(dataset), READS // 10)
                sizes = (f"{total / summary.tokens:.1f}" for total in (size, summary.bytes))
                rows.append([format, latents, f"{size / 1e6:,.0f}", *sizes, f"{ours:,.0f}", f"{theirs:,.0f}"])
        print(f"{machine()}; {summary.written:,} pages, {summary.tokens:,} tokens\n")
        header = ["Container", "Latents", "Folder, MB", "Bytes a token", "In shards alone"]
        print_table([*header, "Random pages/s", "Through zarr or pyarrow"], rows)
        compare_writers(open_dataset(scratch / "rounded-zarr"))


if __name__ == "__main__":
    main()
