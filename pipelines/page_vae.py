"""The recipe for the built-in page VAE. It needs a CUDA GPU to finish in minutes.

    python pipelines/page_vae.py --pdfs corpus/ --out my-vae

docs/vae.md lists the corpus and the font packages that the shipped weights came from.
"""

import json
import os
from pathlib import Path
from typing import Annotated

import torch
import typer

from maple_data.fit.material import Reader
from maple_data.fit.patches import Patches
from maple_data.fit.training import Schedule, train
from maple_data.vae.page import save_network
from maple_data.vae.page_network import PageNetwork, Shape

# Documents by one author share a template, so they are held out together where the corpus allows.
HELD_OUT_DOCUMENTS = frozenset({
    "exam-numerical-analysis.pdf",
    "paper-lie-groups.pdf",
    "paper-tensor-networks.pdf",
    "slides-conference-talk.pdf",
    "survival-analysis.pdf",
    "textbook-abstract-algebra.pdf",
    "textbook-intro-to-proof.pdf",
    "zh-algebra-errata.pdf",
    "zh-exam-gaokao.pdf",
})  # fmt: skip
HELD_OUT_FONTS = (
    "LinLibertine_R.otf",
    "Caladea-Regular.ttf",
    "Lato-Regular.ttf",
    "FiraCode-Regular.ttf",
    "wqy-microhei.ttc",
    "LXGWWenKai-Regular.ttf",
)
"""One face of each family that the benchmark reads. FONTS names no face of these families."""

# File name pattern -> the family's share of the generated pages, whatever its number of faces.
FONTS = {
    "cmun*.ttf": 10, "lmroman*.otf": 6, "latinmodern-math.otf": 3,
    "texgyre*-regular.otf": 7, "texgyre*-italic.otf": 3, "texgyre*-bold.otf": 2, "texgyre*-math.otf": 2,
    "Liberation*-Regular.ttf": 6, "Liberation*-[BI]*.ttf": 3, "Carlito-*.ttf": 3,
    "DejaVu*.ttf": 5, "Free*.ttf": 3, "STIX-*.otf": 3, "STIXMath-Regular.otf": 2, "EBGaramond*.otf": 3,
    "OpenSans-*.ttf": 3, "Roboto-*.ttf": 3, "Inconsolata.otf": 1, "ComicNeue-*.otf": 1,
    "DancingScript-*.otf": 1,
    "NotoSerifCJK-Regular.ttc": 22, "NotoSerifCJK-Bold.ttc": 5, "NotoSansCJK-Regular.ttc": 11,
    "NotoSansCJK-Bold.ttc": 2, "gbsn00lp.ttf": 15, "ukai.ttc": 8,
}  # fmt: skip


def find_fonts(folder: Path) -> list[Path]:
    """The faces that FONTS names, each repeated in proportion to its share."""
    fonts = []
    for pattern, share in FONTS.items():
        faces = sorted(folder.rglob(pattern), key=lambda path: path.name)
        if not faces:
            raise typer.BadParameter(f"No {pattern} under {folder}. docs/vae.md lists the font packages.")
        fonts += [faces[i % len(faces)] for i in range(8 * share)]
    return fonts


def gather(pdfs: Path, fonts: Path, pages: int) -> Patches:
    """Patches from about `pages` pages, half of them rendered from PDFs and half generated."""
    faces = find_fonts(fonts)
    reader = Reader(workers=os.cpu_count() or 1)
    paths = [str(path) for path in sorted(pdfs.rglob("*.pdf")) if path.name not in HELD_OUT_DOCUMENTS]
    documents = reader.survey(paths)
    if not documents:
        raise typer.BadParameter(f"No readable PDF under {pdfs}.")
    # Short documents do not use up their share, so more is asked for than half.
    real = reader.patches(documents, pages * 2 // 3, seed=0)
    generated = reader.generated_patches(faces, documents, pages // 2, seed=0)
    for source, reason in reader.failed.items():
        typer.echo(f"Skipped {source}: {reason}", err=True)
    return Patches.join([real, generated])


def main(
    pdfs: Annotated[Path, typer.Option(help="Folder of training PDFs.")],
    out: Annotated[Path, typer.Option(help="Folder to write the VAE to.")],
    fonts: Annotated[Path, typer.Option(help="Folder searched for the fonts.")] = Path("/usr/share"),
    pages: Annotated[int, typer.Option(help="Pages of material; each takes 1 MB of memory.")] = 6000,
    minutes: Annotated[float, typer.Option(help="Training time.")] = 6.5,
    batch: Annotated[int, typer.Option(help="Cells a step.")] = 32_768,
    device: str = "cuda",
) -> None:
    """Train the page VAE from scratch."""
    patches = gather(pdfs, fonts, pages)
    torch.manual_seed(0)
    network = PageNetwork(Shape())
    steps = train(network, patches, Schedule(60 * minutes, 3e-3, batch), torch.device(device))
    save_network(network, out)
    print(json.dumps({"grey": len(patches.grey), "colour": len(patches.colour), "steps": steps}))


if __name__ == "__main__":
    typer.run(main)
