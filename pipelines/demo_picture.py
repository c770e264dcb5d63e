"""Draws the README's picture: a sample page, the cells that are kept, and what their latents decode to.

python pipelines/demo_picture.py [docs/images/sample.png]
"""

import argparse
from pathlib import Path

import numpy as np
import pymupdf
import typst
from PIL import Image, ImageDraw, ImageFont

from maple_data.pages.foreground import detect_foreground
from maple_data.pages.render import render_page
from maple_data.vae import decode_page, load_vae

SAMPLE = Path(__file__).with_name("samples") / "square-wave.typ"
DETAIL = (64, 480, 448, 1008)  # The cells around the figure, which are shown at full size.
DROPPED, GRID, INK = (222, 228, 236), (184, 55, 43), (29, 36, 51)
GAP, CAPTION = 16, 34


def panels() -> dict[str, Image.Image]:
    """The three pictures, by caption."""
    vae = load_vae("page")
    with pymupdf.open(stream=typst.compile(SAMPLE, ignore_system_fonts=True)) as pdf:
        rendered = render_page(pdf[0])
    foreground = detect_foreground(rendered, vae.cell)
    latents = vae.encode(rendered.pixels, foreground.mask)
    decoded = decode_page(vae, latents, np.argwhere(foreground.mask), foreground.background, rendered.size)
    kept = foreground.mask.repeat(vae.cell, 0).repeat(vae.cell, 1)
    masked = np.where(kept[..., None], rendered.pixels, np.array(DROPPED, np.uint8))

    page = Image.fromarray(rendered.unpadded)
    ImageDraw.Draw(page).rectangle(DETAIL, outline=GRID, width=4)
    page.thumbnail((page.width, DETAIL[3] - DETAIL[1]), Image.Resampling.LANCZOS)
    return {
        "A PDF page": page,
        f"Its foreground: {len(latents):,} cells of {foreground.mask.size:,}": Image.fromarray(masked).crop(
            DETAIL
        ),
        f"Decoded from {vae.channels} values a cell": decoded.crop(DETAIL),
    }


def picture() -> Image.Image:
    parts = panels()
    width = sum(part.width + GAP for part in parts.values()) + GAP
    sheet = Image.new("RGB", (width, DETAIL[3] - DETAIL[1] + CAPTION + GAP + 6), "white")
    draw, font, left, top = ImageDraw.Draw(sheet), ImageFont.load_default(18), GAP, CAPTION + 6
    for caption, part in parts.items():
        draw.text((left + part.width / 2, CAPTION - 6), caption, INK, font, anchor="ms")
        draw.rectangle((left - 1, top - 1, left + part.width, top + part.height), outline="silver")
        sheet.paste(part, (left, top))
        left += part.width + GAP
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, nargs="?", default=Path("docs/images/sample.png"))
    out = parser.parse_args().out
    out.parent.mkdir(parents=True, exist_ok=True)
    picture().quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(out, optimize=True)
    print(f"{out}: {out.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
