"""From PDFs to a briefly trained language model, in a few minutes on two cores.

    python pipelines/demo.py [--pdfs DIR] [--out demo] [--llm ID]

It prints each command before it runs it, so that you can go on from there yourself. Each run starts afresh.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import typst
import yaml

from maple_data import open_dataset

SAMPLES = Path(__file__).with_name("samples")
MOST_PAGES = 40
MARK = ".maple-demo"


def make_samples(folder: Path) -> Path:
    """The project's own sample documents, as PDFs in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for source in sorted(SAMPLES.glob("*.typ")):
        if source.name != "style.typ":
            typst.compile(source, folder / f"{source.stem}.pdf", ignore_system_fonts=True)
    return folder


def training_config(llm: str, dataset: Path, output: Path) -> dict[str, Any]:
    """Some 8,000 tokens: enough to see both stages work and the image loss fall, and no more."""
    pages = open_dataset(dataset)
    joint: dict[str, Any] = {"kind": "joint", "steps": 10}
    if sum(bool(pages.text(i).strip()) for i in range(len(pages))) * 2 <= len(pages):
        print("Most of these pages have no text layer, so the joint stage gets images only.", file=sys.stderr)
        joint["image_ratio"] = 1
    return {
        "output": str(output),
        "model": {"llm": llm, "mar": "tiny"},
        "data": {"pages": str(dataset)},
        "batch": {"tokens": 384},
        "optimizer": {"warmup_steps": 2},
        "validation": {"tokens": 384, "samples": 0},
        "checkpoint": {"keep": 1},
        "stages": [{"kind": "warmup", "steps": 12}, joint],
    }


def run(step: str, program: str, *arguments: str | Path | int) -> None:
    """Run one of the two commands. If it fails it has said why, so the demo only ends."""
    words = [str(argument) for argument in arguments]
    print(f"\n{step}\n$ {shlex.join([program, *words])}", flush=True)
    with subprocess.Popen([sys.executable, "-m", program.replace("-", "_"), *words]) as process:
        try:
            code = process.wait()
        except KeyboardInterrupt:  # The command has had the same Ctrl-C, and is winding down.
            code = process.wait() or 130
    if code:
        raise SystemExit(code)


def demo(pdfs: Path | None, out: Path, llm: str) -> None:
    dataset, training, config, page = (
        out / name for name in ("dataset", "run", "train.yaml", "dataset.html")
    )
    out.mkdir(parents=True, exist_ok=True)
    (out / MARK).touch()
    if dataset.exists():
        print(f"Replacing the earlier demo in {out}.")
    for folder in (dataset, training):
        if folder.exists():
            shutil.rmtree(folder)
    page.unlink(missing_ok=True)

    what = f"up to {MOST_PAGES} pages of {pdfs}" if pdfs else "the sample PDFs"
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
        MOST_PAGES,
    )
    config.write_text(yaml.safe_dump(training_config(llm, dataset, training), sort_keys=False))
    run(f"2/3 Training {llm}", "maple-train", "run", config)
    run("3/3 Drawing the dataset", "maple-data", "show", dataset, "--out", page)
    print(
        f"\nDone. So short a run shows that training works; it does not make a better model.\n"
        f"  Dataset: {dataset}\n"
        f"  Model:   {training / 'model'} (a plain Hugging Face folder)\n"
        f"  Page:    {page.resolve().as_uri()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pdfs", type=Path, help=f"your own PDFs, of which {MOST_PAGES} pages are used")
    parser.add_argument("--out", type=Path, default=Path("demo"), help="default: %(default)s")
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M", help="default: %(default)s")
    arguments = parser.parse_args()
    pdfs, out = arguments.pdfs and arguments.pdfs.expanduser(), arguments.out.expanduser()
    if pdfs and not pdfs.exists():
        parser.error(f"{pdfs} does not exist.")
    if out.exists() and not (out / MARK).exists() and (not out.is_dir() or any(out.iterdir())):
        parser.error(f"{out} holds something that the demo did not write. Choose a new or empty --out.")
    for needed in filter(None, (pdfs, Path(arguments.llm))):
        if any(needed.resolve().is_relative_to((out / name).resolve()) for name in ("dataset", "run")):
            parser.error(f"{needed} is part of the demo that this one would replace. Choose another --out.")
    demo(pdfs, out, arguments.llm)


if __name__ == "__main__":
    main()
