"""Hidden cells sampled from noise, side by side across runs (the paper's section F)."""

import math
from typing import Any

import numpy as np
from skimage.metrics import structural_similarity

from maple_core.errors import MapleError
from maple_data.dataset import Page, open_dataset
from maple_train.analysis.arms import Arm
from maple_train.analysis.parts import Missing, Part, Picture, Table, panels, png
from maple_train.training.folder import Snapshot

_CROP = 256
_SHOWN_PAGES = 2
_MEASURES = ("psnr_hidden", "ssim_hidden", "psnr", "ssim")


def fidelity(truth: np.ndarray, image: np.ndarray, hidden: np.ndarray) -> dict[str, float | None]:
    """PSNR in dB and SSIM of uint8 [H, W, 3] images: whole, and where bool [H, W] `hidden` is set.

    PSNR is None where the images are equal.
    """
    error = np.square(truth.astype(float) - image).mean(-1)
    ssim, local = structural_similarity(truth, image, channel_axis=-1, data_range=255, full=True)

    def psnr(mse: float) -> float | None:
        return 10 * math.log10(255**2 / mse) if mse else None

    return {
        "psnr": psnr(error.mean()),
        "ssim": float(ssim),
        "psnr_hidden": psnr(error[hidden].mean()),
        "ssim_hidden": float(local[hidden].mean()),
    }


def visual_snapshots(arm: Arm) -> list[Snapshot]:
    """Snapshots up to the last stage with pages, after which the LLM drifts from the visual modules."""
    if not arm.run or not arm.run.config.uses("image"):
        return []
    last = max(
        (line["step"] for line in arm.lines("train") if line["stage"] in ("warmup", "joint")), default=0
    )
    return [snapshot for snapshot in arm.run.snapshots() if snapshot.has_visual and snapshot.step <= last]


def probe_pages(arm: Arm, count: int) -> tuple[list[Page], str]:
    """Pages to look at, and what to call them."""
    assert arm.run
    if pages := arm.run.held_out_pages(count):
        return pages, "held-out"
    dataset = open_dataset(arm.run.page_locations[0])
    return [
        dataset[int(i)] for i in np.unique(np.linspace(0, len(dataset) - 1, count).astype(int))
    ], "training"


def lacking_pages(arms: list[Arm], pages: int) -> list[Missing]:
    if not any(map(visual_snapshots, arms)):
        return [Missing("This needs a run with a warmup or joint stage.", "maple-train run config.yaml")]
    return (
        [] if pages else [Missing("This was left out by --pages 0.", "maple-train report RUN... --pages 2")]
    )


def unreadable(label: str, error: MapleError) -> Missing:
    return Missing(f"The pages or weights of {label} cannot be read: {error}", "maple-data build --pdfs DIR")


def reconstructions_part(arms: list[Arm], pages: int, device: str) -> Part:
    part = Part(
        "Reconstructions",
        "Each run's last visual snapshot draws the hidden cells from noise. Runs on the same data get the "
        "same pages, masks and noise. Background and visible cells are given, which flatters the "
        "whole-page figures: read those for hidden cells. PSNR and SSIM reward blur, so blank cells can "
        "beat a sharp but wrong sample.",
    )
    if lacking := lacking_pages(arms, pages):
        part.blocks.extend(lacking)
        return part
    groups: dict[Any, list[Arm]] = {}
    for arm in arms:
        if arm.run and visual_snapshots(arm):
            groups.setdefault((*arm.run.page_locations, arm.run.config.validation.fraction), []).append(arm)
    for number, group in enumerate(groups.values(), 1):
        try:
            part.blocks.extend(_compare(group, pages, device, f"reconstructions-{number}"))
        except MapleError as error:
            part.blocks.append(unreadable(group[0].label, error))
    return part


def _compare(group: list[Arm], count: int, device: str, name: str) -> list[Table | Picture | str]:
    from maple_train.model.sampling import reconstruct
    from maple_train.training.export import load_model

    assert group[0].run
    pages, kind = probe_pages(group[0], count)
    vae = open_dataset(group[0].run.page_locations[0]).vae.to(device)
    views: list[list[tuple[str, np.ndarray]]] = [[] for _ in pages]
    numbers: list[dict[str, Any]] = []
    notes: list[Table | Picture | str] = []
    for arm in group:
        model, _ = load_model(visual_snapshots(arm)[-1], device)
        for page, row in zip(pages, views, strict=True):
            if (result := reconstruct(model, vae, page, seed=0)) is None:
                notes.append(f"The objective of {arm.label} does not generate cells.")
                break
            truth = np.asarray(result.original if page.image is None else page.image)
            hidden = _pixel_mask(page, np.asarray(result.hidden), vae.cell)
            where = {"source": page.source, "page": page.number + 1}
            if not row:
                row += [("original", truth), ("masked input", np.asarray(result.masked))]
                blank = fidelity(truth, _blanked(truth, hidden), hidden)
                numbers.append({"model": "hidden cells left blank", **where, **blank})
            row.append((arm.label, sampled := np.asarray(result.sampled)))
            numbers.append({"model": arm.label, **where, **fidelity(truth, sampled, hidden)})
        del model
    if not numbers:
        return notes
    original = "decoded true latents" if pages[0].image is None else "pixels"
    rows = [
        [label, *(_mean([n[key] for n in numbers if n["model"] == label], key) for key in _MEASURES)]
        for label in dict.fromkeys(each["model"] for each in numbers)
    ]
    header = ["Model", "PSNR, hidden cells", "SSIM, hidden cells", "PSNR, page", "SSIM, page"]
    sources = "; ".join(f"{page.source}, page {page.number + 1}" for page in pages[:_SHOWN_PAGES])
    return [
        Table(f"Means over {kind} pages (n = {len(pages)}), against their {original}", header, rows),
        Picture(name, f"Each page, then its busiest part enlarged ({sources}).", _draw(views), numbers),
        *notes,
    ]


def _pixel_mask(page: Page, hidden: np.ndarray, cell: int) -> np.ndarray:
    grid = np.zeros(page.grid, bool)
    grid[tuple(page.pos_2d[hidden].T)] = True
    return grid.repeat(cell, 0).repeat(cell, 1)[: page.size[1], : page.size[0]]


def _blanked(truth: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """What knowing nothing would score: hidden cells in the page's usual colour."""
    return np.where(hidden[..., None], np.median(truth, axis=(0, 1)).astype(np.uint8), truth)


def _mean(values: list[float | None], key: str) -> str:
    finite = [value for value in values if value is not None]
    return (
        "exact" if not finite else f"{np.mean(finite):.1f} dB" if "psnr" in key else f"{np.mean(finite):.3f}"
    )


def _draw(views: list[list[tuple[str, np.ndarray]]]) -> bytes:
    views = views[:_SHOWN_PAGES]
    columns = len(views[0])
    if columns <= 3:  # a page and its detail fit in one row
        figure, axes = panels(len(views), 2 * columns, width=2.1, height=3.4)
    else:
        figure, axes = panels(2 * len(views), columns, width=2.8, height=3.2)
    for row, cells in zip(views, axes.reshape(len(views), 2, -1), strict=True):
        crop = _busiest(row[0][1])
        for (label, image), whole, detail in zip(row, *cells, strict=True):
            for ax, pixels in ((whole, image), (detail, image[crop])):
                ax.imshow(pixels)
                ax.set(title=label, xticks=[], yticks=[], anchor="N")
                ax.spines[:].set(visible=True, color="0.8")
    return png(figure)


def _busiest(image: np.ndarray) -> tuple[slice, slice]:
    height, width = (range(0, max(side - _CROP, 0) + 1, _CROP // 4) for side in image.shape[:2])
    crops = [(slice(y, y + _CROP), slice(x, x + _CROP)) for y in height for x in width]
    edges = np.abs(np.diff(image.mean(-1), axis=1))
    return max(crops, key=lambda crop: edges[crop].sum())
