"""Data augmentation that makes a clean page look printed, aged and scanned."""

import cv2
import numpy as np
from numpy.typing import NDArray


def simulate_scan(image: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """An RGB image as a random scanner might return it: skewed, soft, grainy and compressed."""
    height, width, _ = image.shape
    skew = cv2.getRotationMatrix2D((width / 2, height / 2), rng.normal(0, 0.8), 1)
    page = cv2.warpAffine(image, skew, (width, height), borderMode=cv2.BORDER_REPLICATE)
    if rng.random() < 0.25:
        return _bilevel(page, rng)
    page = cv2.GaussianBlur(page, (0, 0), rng.uniform(0.2, 0.7)).astype(np.float32) / 255

    yellowing = rng.uniform(0, 1) * np.array([0, 14, 50]) + rng.normal(0, 3, 3)
    paper, ink = rng.uniform(180, 255) - yellowing, rng.uniform(0, 70) + rng.normal(0, 5, 3)
    page = ink.astype(np.float32) + page * (paper - ink).astype(np.float32)
    light = cv2.resize(rng.normal(1, 0.04, (4, 4)).astype(np.float32), (width, height))
    grain = rng.standard_normal((height, width), np.float32) * rng.uniform(0.5, 6)
    degraded = np.clip(page * light[..., None] + grain[..., None], 0, 255).astype(np.uint8)

    if rng.random() < 0.4:
        degraded = degraded[..., 1:2].repeat(3, axis=2)
    _, jpeg = cv2.imencode(".jpg", degraded, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 98))])
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), np.uint8)


def _bilevel(page: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Black and white at a finer resolution, as a fax or a book scan, then scaled back down."""
    height, width, _ = page.shape
    zoom = rng.uniform(2, 3.5)
    fine = cv2.resize(page[..., 1], None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
    _, fine = cv2.threshold(fine, rng.uniform(165, 215), 255, cv2.THRESH_BINARY)
    grey = cv2.resize(fine, (width, height), interpolation=cv2.INTER_AREA)
    return np.asarray(grey[..., None].repeat(3, axis=2), np.uint8)
