"""Tiny diffusers VAEs of every supported family: the real classes, with seeded random weights."""

import diffusers
import torch


def _kl_shape(levels, **more):
    return {
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
        "block_out_channels": [4] * (levels - 1) + [8],
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "latent_channels": 4,
        **more,
    }


def _dc_shape(levels):
    half = {
        "block_types": ["ResBlock"] * (levels - 1) + ["EfficientViTBlock"],
        "block_out_channels": [4] * (levels - 2) + [8, 8],
        "layers_per_block": [1] * levels,
        "qkv_multiscales": [()] * (levels - 1) + [(5,)],
    }
    both = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in half.items()}
    return {**both, "latent_channels": 4, "attention_head_dim": 4, "scaling_factor": 0.41}


_STATISTICS = {"latents_mean": [0.3, -0.2, 0.1, -0.4], "latents_std": [0.5, 1.5, 0.8, 2.0]}
_TINY = {
    "encoder_block_out_channels": [8] * 4,
    "decoder_block_out_channels": [8] * 4,
    "num_encoder_blocks": [1] * 4,
    "num_decoder_blocks": [1] * 4,
}
SHAPES = {
    "kl": ("AutoencoderKL", _kl_shape(4, scaling_factor=0.36, shift_factor=0.12)),
    "kl-statistics": ("AutoencoderKL", _kl_shape(4, scaling_factor=0.5, **_STATISTICS)),
    "kl16": ("AutoencoderKL", _kl_shape(5, scaling_factor=0.23)),
    "tiny": ("AutoencoderTiny", _TINY),
    "dc": ("AutoencoderDC", _dc_shape(6)),
    "dc64": ("AutoencoderDC", _dc_shape(7)),
    "qwen": (
        "AutoencoderKLQwenImage",
        {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1, **_STATISTICS},
    ),
    "flux2": ("AutoencoderKLFlux2", _kl_shape(4)),
}
FAMILIES = ["kl", "tiny", "dc", "qwen", "flux2"]


def tiny_vae(shape, seed=0, **changes):
    kind, config = SHAPES[shape]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = getattr(diffusers, kind)(**{**config, **changes})
        if shape == "flux2":
            # Fresh statistics are 0 and 1, with which a missing normalisation would pass.
            model.bn.running_mean.normal_(0, 0.3)
            model.bn.running_var.uniform_(0.2, 2)
        if shape == "tiny":
            # With no normalising layers, its default weights lose the picture on the way.
            for module in model.modules():
                if isinstance(module, torch.nn.Conv2d):
                    torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    return model.eval().requires_grad_(False)


def save_tiny_vae(shape, folder, seed=0, **changes):
    """Write the VAE as diffusers does, and give the folder's name."""
    tiny_vae(shape, seed, **changes).save_pretrained(folder)
    return str(folder)
