"""What differs between diffusers' VAE classes: how each is called, loaded and normalised."""

from typing import Any

import diffusers
import torch
from torch import Tensor
from torch.nn import functional

from maple_data.vae.interface import VaeError
from maple_data.vae.locate import VaeFiles

# diffusers' classes share no typed base for encode, decode and config.
Model = Any


def raw_encode(model: Model, images: Tensor) -> Tensor:
    """Images [B, 3, H, W] in [-1, 1] -> the posterior mean [B, C, h, w], not yet normalised."""
    match type(model).__name__:
        case "AutoencoderTiny" | "AutoencoderDC":
            latents: Tensor = model.encode(images)[0]
        case "AutoencoderKLQwenImage":
            latents = model.encode(images[:, :, None]).latent_dist.mode()[:, :, 0]
        case "AutoencoderKLFlux2":
            # Its statistics are those of 2 x 2 patches, so the fold comes before normalising.
            latents = functional.pixel_unshuffle(model.encode(images).latent_dist.mode(), 2)
        case _:
            latents = model.encode(images).latent_dist.mode()
    return latents


def raw_decode(model: Model, latents: Tensor) -> Tensor:
    """The inverse of `raw_encode`: [B, C, h, w] -> [B, 3, H, W]."""
    images: Tensor
    match type(model).__name__:
        case "AutoencoderKLQwenImage":
            images = model.decode(latents[:, :, None]).sample[:, :, 0]
        case "AutoencoderKLFlux2":
            images = model.decode(functional.pixel_shuffle(latents, 2)).sample
        case _:
            images = model.decode(latents).sample
    return images


def normalisation(model: Model) -> tuple[Tensor, Tensor]:
    """(shift, scale), each [C or 1, 1, 1]: the family's pipeline uses (z - shift) * scale."""
    config = model.config
    factor = 1.0 if config.get("scaling_factor") is None else config.scaling_factor
    if type(model).__name__ == "AutoencoderKLFlux2":
        shift = model.bn.running_mean.clone()
        scale = (model.bn.running_var + config.batch_norm_eps).rsqrt()
    elif config.get("latents_mean") is not None and config.get("latents_std") is not None:
        shift = torch.tensor(config.latents_mean)
        scale = factor / torch.tensor(config.latents_std)
    else:
        shift = torch.tensor(config.get("shift_factor") or 0.0)
        scale = torch.tensor(factor)
    return shift.float().reshape(-1, 1, 1), scale.float().reshape(-1, 1, 1)


def load_model(found: VaeFiles) -> Model:
    """The model in fp32 on the CPU, frozen, with every weight taken from its files."""
    weights = found.files[1]
    variant = next((name for name in ("fp16", "bf16") if f".{name}." in weights), None)
    advice = "Its config.json and its weights must come from the same model."
    logging: Any = diffusers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        # Building a model draws random weights, which must not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            model, report = getattr(diffusers, found.kind).from_pretrained(
                found.folder,
                variant=variant,
                use_safetensors=not weights.endswith(".bin"),
                local_files_only=True,
                low_cpu_mem_usage=diffusers.utils.is_accelerate_available(),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    # A wrong config reaches the constructor unchecked, and fails there in any number of ways.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise VaeError(
            f"The {found.kind} in {found.hub or found.folder} cannot be loaded"
            f" ({type(error).__name__}: {cause}). {advice}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)

    # diffusers only warns of these, and leaves the weights concerned at random.
    faults = {
        "missing": report["missing_keys"],
        "of another shape": [entry[0] for entry in report["mismatched_keys"]],
        "not in the model": report["unexpected_keys"],
    }
    listed = [f"{len(keys)} {fault}, such as {min(keys)}" for fault, keys in faults.items() if keys]
    if listed:
        raise VaeError(
            f"The weights in {found.hub or found.folder} do not fit its {found.kind}:"
            f" {'; '.join(listed)}. {advice}"
        )
    return model.float().eval().requires_grad_(False)
