"""How a build's time and memory grow: ten times the pages, and 20,000 one-page files.

python -m benchmarks.build_scale --pdfs DIR
"""

import argparse
import tempfile
from pathlib import Path

import pymupdf

from benchmarks.measuring import corpus_folder, machine, measure_build, print_table


def copies(source: Path, folder: Path, count: int) -> None:
    """Each copy ends in a comment of its own, so it is another document."""
    folder.mkdir()
    for path in source.glob("*.pdf"):
        for n in range(count):
            (folder / f"{n}-{path.name}").write_bytes(path.read_bytes() + f"\n% {n}\n".encode())


def one_page_files(folder: Path, count: int) -> None:
    document = pymupdf.open()
    page = document.new_page()
    page.insert_text((72, 72), "A short letter.")
    document.update_stream(
        page.get_contents()[0], b"BT /helv 12 Tf 72 700 Td (Letter 00000000) Tj ET", compress=False
    )
    template = document.tobytes()
    for n in range(count):
        path = folder / f"{n // 1000}/{n}.pdf"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(template.replace(b"Letter 00000000", b"Letter %08d" % n))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pdfs", type=Path, default=corpus_folder(), required=corpus_folder() is None)
    source = parser.parse_args().pdfs
    rows = []
    for kind, count in (("copies", 1), ("copies", 10), ("one-page files", 2000), ("one-page files", 20_000)):
        with tempfile.TemporaryDirectory() as scratch:
            folder, config = Path(scratch, "in"), Path(scratch, "config.yaml")
            if kind == "copies":
                copies(source, folder, count)
            else:
                one_page_files(folder, count)
            config.write_text(f"deduplicate: {kind != 'copies'}")  # Or nine copies would not be stored.
            run = measure_build(folder, Path(scratch, "out"), "--config", config)
        pages = run.result["pages"]
        each = 1000 * (run.seconds - run.result["startup_seconds"]) / pages
        name = f"The corpus x {count}" if kind == "copies" else f"{count:,} one-page files"
        rows.append(
            [
                name,
                f"{pages:,}",
                f"{run.seconds:.0f}",
                f"{each:.1f}",
                f"{run.driver_mb:.0f}",
                f"{run.worker_mb:.0f}",
            ]
        )
    print(f"{machine()}\n")
    print_table(["Input", "Pages", "Seconds", "ms a page after start-up", "Driver MB", "Worker MB"], rows)


if __name__ == "__main__":
    main()
