"""Where projected patches lie among the LLM's token embeddings (the paper's section G)."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize

from maple_core.errors import MapleError
from maple_core.terminal import progress
from maple_data.dataset import Page
from maple_train.analysis.arms import Arm
from maple_train.analysis.blocks import COLOURS, Block, Picture, Table, panels
from maple_train.analysis.reconstructions import sample_pages, unreadable, visual_snapshots
from maple_train.training.folder import Snapshot

VOCABULARY = 20_000
_PATCHES = 1_000
_SNAPSHOTS = 6
_TOKENS = 6
_HEADER = ["Snapshot", "Median cosine", "Shuffled", "Commonest nearest tokens, and their patches"]
_EDGES = np.linspace(-1, 1, 401)


def nearest_tokens(patches: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of [N, H] patches, the index of the nearest of [V, H] tokens by cosine, and that cosine."""
    cosines = normalize(patches) @ normalize(tokens).T
    return cosines.argmax(1), cosines.max(1).clip(-1, 1)


def _sample(count: int, most: int) -> np.ndarray:
    """The same uniform sample at every checkpoint."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def section(arms: list[Arm], pages: int, device: str) -> Iterator[Block]:
    yield (
        f"Up to {_PATCHES:,} patches, as they enter the LLM, against {VOCABULARY:,} uniformly sampled token "
        "embeddings, the same ones at each snapshot. Any vector has some nearest token, so the dashed line "
        "shows the median that the same patches reach with their coordinates shuffled."
    )
    for number, arm in enumerate(filter(visual_snapshots, arms), 1):
        try:
            yield from _one_run(arm, 4 * pages, device, f"geometry-{number}")
        except MapleError as error:
            yield unreadable(arm.label, error)


def _one_run(arm: Arm, count: int, device: str, name: str) -> Iterator[Block]:
    pages, kind = sample_pages(arm, count)
    snapshots = visual_snapshots(arm)
    chosen = np.unique(np.linspace(0, len(snapshots) - 1, _SNAPSHOTS).round().astype(int))
    probes = []
    with progress(f"Geometry of {arm.label}", len(chosen), "snapshots") as meter:
        for index in chosen:
            if probe := _probe(snapshots[index], pages, device):
                probes.append(probe)
            meter.advance()
    if not probes:
        yield f"The objective of {arm.label} does not implement embed_cells."
        return
    caption = (
        f"{arm.label}: {len(probes[0]['nearest']):,} patches of {kind} pages against "
        f"{probes[0]['vocabulary']:,} tokens. Top: t-SNE, coloured by the commonest nearest tokens, the "
        "rest grey. Bottom: each patch's cosine with its nearest token."
    )
    yield Picture(name, caption, _draw(arm.label, probes), {"model": arm.label, "snapshots": probes})
    yield Table(arm.label, _HEADER, [_table_row(probe) for probe in probes])


def _probe(snapshot: Snapshot, pages: list[Page], device: str) -> dict[str, Any] | None:
    from maple_train.model.sampling import patch_embeddings
    from maple_train.training.export import load_model

    model, tokenizer = load_model(snapshot, device)
    found = [each.numpy() for page in pages if (each := patch_embeddings(model, page)) is not None]
    if not found:
        return None
    patches = np.concatenate(found)
    patches = patches[_sample(len(patches), _PATCHES)]
    table = model.llm.get_input_embeddings().weight.detach()
    ids = _sample(min(len(table), len(tokenizer)), VOCABULARY)  # rows past the tokenizer's end are padding
    tokens = table[ids].float().cpu().numpy()
    nearest, cosines = nearest_tokens(patches, tokens)
    _, by_chance = nearest_tokens(np.random.default_rng(0).permuted(patches, axis=1), tokens)
    commonest = Counter(ids[nearest].tolist()).most_common(_TOKENS)
    return {
        "step": snapshot.step,
        "stage": snapshot.stage if snapshot.step else "start",
        "vocabulary": len(ids),
        "median_cosine": float(np.median(cosines)),
        "median_cosine_shuffled": float(np.median(by_chance)),
        "histogram": {"edges": _EDGES.round(3).tolist(), "counts": np.histogram(cosines, _EDGES)[0].tolist()},
        "commonest": [{"id": i, "token": _token_text(tokenizer, i), "patches": n} for i, n in commonest],
        "nearest": ids[nearest].tolist(),
        "tsne": _tsne(patches).astype(float).round(3).tolist(),
    }


def _token_text(tokenizer: Any, token: int) -> str:
    """A token's text, or its vocabulary entry where it is only part of a character."""
    text = tokenizer.decode([token])
    return str(tokenizer.convert_ids_to_tokens(token) if "\ufffd" in text else text)


def _tsne(patches: np.ndarray) -> np.ndarray:
    if len(patches) < 4:
        return np.zeros((len(patches), 2))
    perplexity = min(30, (len(patches) - 1) / 3)
    return TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(normalize(patches))


def _table_row(probe: dict[str, Any]) -> list[str]:
    return [
        f"{probe['stage']}, step {probe['step']}",
        f"{probe['median_cosine']:.3f}",
        f"{probe['median_cosine_shuffled']:.3f}",
        ", ".join(f"{each['token']!r} ({each['patches']})" for each in probe["commonest"]),
    ]


def _draw(label: str, probes: list[dict[str, Any]]) -> Figure:
    figure, axes = panels(2 * len(probes), len(probes), width=2.5, height=2.7)
    top, bottom = axes[: len(probes)], axes[len(probes) :]
    top[0].get_gridspec().set_height_ratios([2, 1])
    counts = np.array([probe["histogram"]["counts"] for probe in probes])
    seen = [*_EDGES[:-1][counts.any(0)], *(probe["median_cosine_shuffled"] for probe in probes)]
    limits = {"xlim": (min(seen) - 0.01, max(seen) + 0.015), "ylim": (0, 1.05 * counts.max())}
    for probe, above, below in zip(probes, top, bottom, strict=True):
        points, nearest = np.array(probe["tsne"]), np.array(probe["nearest"])
        above.scatter(*points.T, s=4, color="0.82", linewidths=0)
        handles = [
            above.scatter(*points[nearest == each["id"]].T, s=7, color=colour, linewidths=0)
            for each, colour in zip(probe["commonest"], COLOURS, strict=False)
        ]
        names = [ascii(each["token"])[:14] for each in probe["commonest"]]  # no font has every token's glyphs
        above.legend(
            handles, names, ncols=2, loc="upper center", bbox_to_anchor=(0.5, 0), fontsize=7.5,
            markerscale=2, columnspacing=0.4, handletextpad=0,
        )  # fmt: skip
        above.set_title(f"{probe['stage']}, step {probe['step']}")
        above.set_axis_off()
        below.stairs(probe["histogram"]["counts"], _EDGES, fill=True, color=COLOURS[0])
        below.axvline(probe["median_cosine_shuffled"], color="0.2", linestyle="--", linewidth=1)
        below.set(xlabel="top-1 cosine", **limits)
    figure.suptitle(label, fontweight="bold")
    bottom[0].set_ylabel("patches")
    return figure
