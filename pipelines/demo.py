"""Builds a dataset from PDFs and briefly trains a language model on it, in a few minutes on two cores.

    python pipelines/demo.py [--pdfs DIR] [--out demo] [--llm ID]

It prints each command before running it, so that you can repeat it yourself. Each run replaces the last one.
"""

import argparse
import functools
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import typst
import yaml

from maple_data import open_dataset
from maple_train.data.holdout import FEWEST_DOCUMENTS

SAMPLES = Path(__file__).with_name("samples")
MAX_PAGES = 40
MARKER_FILE = ".maple-demo"
WORKSHEET_PRIMES = (5, 7, 11, 13, 17, 19)


def make_samples(folder: Path) -> Path:
    """Write the project's sample documents to `folder` as PDFs.

    The worksheets make the documents numerous enough for training to hold out a whole one.
    """
    folder.mkdir(parents=True, exist_ok=True)
    compile_pdf = functools.partial(typst.compile, ignore_system_fonts=True)
    for name in ("coin-slides", "square-roots", "square-wave"):
        compile_pdf(SAMPLES / f"{name}.typ", folder / f"{name}.pdf")
    for prime in map(str, WORKSHEET_PRIMES):
        compile_pdf(SAMPLES / "worksheet.typ", folder / f"worksheet-{prime}.pdf", sys_inputs={"prime": prime})
    return folder


def training_config(llm: str, dataset: Path, output: Path) -> dict[str, Any]:
    """A run of about 8,000 tokens, which is just enough to see both stages work and the image loss fall."""
    pages = open_dataset(dataset)
    joint: dict[str, Any] = {"kind": "joint", "steps": 10}
    if sum(bool(pages.text(i).strip()) for i in range(len(pages))) * 2 <= len(pages):
        print("Most of these pages have no text layer, so the joint stage gets images only.", file=sys.stderr)
        joint["image_ratio"] = 1
    validation: dict[str, Any] = {"tokens": 384, "samples": 0}
    if len(set(pages.index.doc)) < FEWEST_DOCUMENTS:
        print("There are too few documents to hold one out, so the demo skips validation.", file=sys.stderr)
        validation["fraction"] = 0
    return {
        "output": str(output),
        "model": {"llm": llm, "mar": "tiny"},
        "data": {"pages": str(dataset)},
        "batch": {"tokens": 384},
        "optimizer": {"warmup_steps": 2},
        "validation": validation,
        "checkpoint": {"keep": 1},
        "stages": [{"kind": "warmup", "steps": 12}, joint],
    }


def run(step: str, program: str, *arguments: str | Path | int) -> None:
    """Run `maple-data` or `maple-train`. If it fails, the demo exits with the same code."""
    words = [str(argument) for argument in arguments]
    print(f"\n{step}\n$ {shlex.join([program, *words])}", flush=True)
    with subprocess.Popen([sys.executable, "-m", program.replace("-", "_"), *words]) as process:
        try:
            code = process.wait()
        except KeyboardInterrupt:  # The command received the Ctrl-C too, and is stopping.
            code = process.wait() or 130
    if code:
        raise SystemExit(code)


def demo(pdfs: Path | None, out: Path, llm: str) -> None:
    dataset, training, config, page = (
        out / name for name in ("dataset", "run", "train.yaml", "dataset.html")
    )
    out.mkdir(parents=True, exist_ok=True)
    (out / MARKER_FILE).touch()
    if dataset.exists():
        print(f"Replacing the earlier demo in {out}.")
    for folder in (dataset, training):
        if folder.exists():
            shutil.rmtree(folder)
    page.unlink(missing_ok=True)

    what = f"up to {MAX_PAGES} pages of {pdfs}" if pdfs else "the sample PDFs"
    source = pdfs or make_samples(out / "samples")
    run(
        f"1/3 Encoding {what}",
        "maple-data",
        "build",
        "--pdfs",
        source,
        "--out",
        dataset,
        "--limit",
        MAX_PAGES,
    )
    config.write_text(yaml.safe_dump(training_config(llm, dataset, training), sort_keys=False))
    run(f"2/3 Training {llm}", "maple-train", "run", config)
    run("3/3 Writing a preview of the dataset", "maple-data", "show", dataset, "--out", page)
    print(
        f"\nDone. This run shows that training works, but it is too short to improve the model.\n"
        f"  Dataset: {dataset}\n"
        f"  Model:   {training / 'model'} (a plain Hugging Face folder)\n"
        f"  Preview: {page.resolve().as_uri()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pdfs", type=Path, help=f"your own PDFs, of which {MAX_PAGES} pages are used")
    parser.add_argument("--out", type=Path, default=Path("demo"), help="default: %(default)s")
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M", help="default: %(default)s")
    arguments = parser.parse_args()
    pdfs, out = arguments.pdfs and arguments.pdfs.expanduser(), arguments.out.expanduser()
    if pdfs and not pdfs.exists():
        parser.error(f"{pdfs} does not exist.")
    if out.exists() and not (out / MARKER_FILE).exists() and (not out.is_dir() or any(out.iterdir())):
        parser.error(f"{out} contains files that the demo did not write. Choose a new or empty --out.")
    for needed in filter(None, (pdfs, Path(arguments.llm))):
        if any(needed.resolve().is_relative_to((out / name).resolve()) for name in ("dataset", "run")):
            parser.error(f"{needed} is part of an earlier demo and would be deleted. Choose another --out.")
    demo(pdfs, out, arguments.llm)


if __name__ == "__main__":
    main()
