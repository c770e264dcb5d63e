"""The dataset card, README.md. Its header tells `datasets.load_dataset` which files to read."""

from collections.abc import Sequence

import yaml

from maple_core.terminal import byte_size
from maple_data.dataset.manifest import Manifest
from maple_data.dataset.shards import shard_path
from maple_data.dataset.tables import Shard

CARD = "README.md"
_LISTED_SHARDS = 1000


def dataset_card(
    manifest: Manifest, shards: Sequence[Shard], name: str = "PATH", license: str | None = None
) -> str:
    """`name` is what the examples load: a hub id, or a placeholder for the folder."""
    header: dict[str, object] = {"tags": ["maple", "visual-pretraining"]}
    if license:
        header["license"] = license
    if manifest.format == "hf":
        # Naming each shard hides those of an unfinished build. Past a point the header would be too long.
        listed = len(shards) <= _LISTED_SHARDS
        paths = [shard_path(shard.name, "hf") for shard in shards] if listed else "data/*/*.parquet"
        header["configs"] = [{"config_name": "default", "data_files": [{"split": "train", "path": paths}]}]
    summary, vae = manifest.summary, manifest.vae
    facts = {
        "Pages": f"{summary.written:,} of {summary.pages:,}, from {summary.files:,} files",
        "Tokens": f"{summary.tokens:,}",
        "Size": byte_size(summary.bytes),
        "VAE": f"{vae.hub or vae.kind}, {vae.channels} values a {vae.cell} px cell, `{vae.sha256[:12]}`",
        "Settings": ", ".join(f"`{key}: {value}`" for key, value in manifest.settings),
        "Dropped pages": ", ".join(f"{n:,} {reason}" for reason, n in summary.reasons.items()) or "none",
    }
    location = name if name == "PATH" else f"hf://datasets/{name}"
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        "# Document pages as sparse latents",
        "Made by `maple-data` for visual pretraining of language models. Each row is a page: one VAE latent "
        "for each foreground cell, in raster order, with its positions and the page's text layer.",
        "| | |\n|---|---|\n" + "\n".join(f"| {key} | {value} |" for key, value in facts.items()),
        f'```python\nfrom maple_data import open_dataset\n\npage = open_dataset("{location}")[0]\n```',
    ]
    if manifest.format == "hf":
        parts.insert(
            -1,
            "```python\nimport numpy as np\nfrom datasets import load_dataset\n\n"
            f'pages = load_dataset("{name}", split="train", streaming=True)\npage = next(iter(pages))\n'
            f'latents = np.array(page["latents"], np.float16).reshape(-1, {vae.channels})\n'
            'pos_1d, pos_2d = np.array(page["pos_1d"]), np.array(page["pos_2d"])\n```',
        )
    return "\n\n".join(parts) + "\n"
