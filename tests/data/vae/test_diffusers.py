import json
import shutil
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from maple_data.vae import NonFiniteLatents, VaeError, decode_page, load_vae, locate_vae
from maple_data.vae.diffusers_vae import DiffusersVae
from maple_train.config import TrainConfig
from maple_train.training.run import train
from tests.diffusers_models import FAMILIES, save_tiny_vae, tiny_vae
from tests.train import tiny

WEIGHTS = "diffusion_pytorch_model.safetensors"


def load(shape, folder, dtype=torch.float32, batch=None, **changes):
    return DiffusersVae(locate_vae(save_tiny_vae(shape, folder, **changes)), dtype=dtype, batch=batch)


def page(tile_rows=1, tile_cols=1):
    blocks = np.random.default_rng(0).integers(0, 256, (tile_rows * 32, tile_cols * 32, 3), np.uint8)
    return blocks.repeat(8, 0).repeat(8, 1)


def full_mask(vae, pixels):
    return np.ones((pixels.shape[0] // vae.cell, pixels.shape[1] // vae.cell), bool)


def as_image(tile):
    return torch.from_numpy(tile).permute(2, 0, 1)[None] / 127.5 - 1


def pipeline_latents(shape, model, image):
    """[cells, D], as computed by the code of the family's own pipeline."""
    encode = model.encode

    def without_noise(images):
        output = encode(images)
        if hasattr(output, "latent_dist"):
            output.latent_dist.std = torch.zeros(())
        return output

    model.encode = without_noise
    pipe = SimpleNamespace(vae=model)
    flux, flux2 = diffusers.FluxImg2ImgPipeline, diffusers.Flux2Pipeline
    if shape == "flux2":
        pipe._patchify_latents = flux2._patchify_latents
        return flux2._pack_latents(flux2._encode_vae_image(pipe, image, None))[0]
    if shape == "qwen":
        qwen = diffusers.QwenImageImg2ImgPipeline
        return qwen._pack_latents(qwen._encode_vae_image(pipe, image[:, :, None], None), 1, 4, 32, 32)[0]
    if shape == "dc":
        pipe.vae_scale_factor, pipe.scheduler = 32, SimpleNamespace(config=SimpleNamespace(sigma_data=1))
        latents = diffusers.SanaSprintImg2ImgPipeline.prepare_latents(
            pipe, image, torch.zeros(()), 1, 4, 256, 256, torch.float32, image.device, None
        )
    elif shape in ("kl", "tiny"):
        latents = flux._encode_vae_image(pipe, image, None)
    else:
        latents = diffusers.StableDiffusionXLImg2ImgPipeline.prepare_latents(
            pipe, image, None, 1, 1, torch.float32, image.device, add_noise=False
        )
    if latents.shape[-1] == 32:
        return flux._pack_latents(latents, 1, 4, 32, 32)[0]
    return latents[0].flatten(1).T


@pytest.mark.parametrize("shape", [*FAMILIES, "kl-statistics", "kl16"])
def test_latents_are_those_of_the_familys_pipeline(shape, tmp_path):
    vae, tile = load(shape, tmp_path), page()
    expected = pipeline_latents(shape, tiny_vae(shape), as_image(tile)).numpy()
    latents = vae.encode(tile, full_mask(vae, tile))
    assert (vae.cell, vae.channels) == (32 if shape == "dc" else 16, expected.shape[1])
    assert latents.dtype == np.float16
    assert expected.std(axis=0).min() > 0.003
    np.testing.assert_allclose(latents, expected, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("shape", [*FAMILIES, "kl-statistics"])
def test_decoding_gives_the_models_own_round_trip_with_gradients(shape, tmp_path):
    vae, model, tile = load(shape, tmp_path), tiny_vae(shape), page()
    image = as_image(tile)[:, :, None] if shape == "qwen" else as_image(tile)
    raw = model.encode(image)[0]
    expected = model.decode(raw if torch.is_tensor(raw) else raw.mode()).sample.reshape(3, 256, 256)
    expected = expected.clamp(-1, 1).unfold(1, vae.cell, vae.cell).unfold(2, vae.cell, vae.cell)

    mask = full_mask(vae, tile)
    latents = torch.from_numpy(vae.encode(tile, mask)).float().requires_grad_()
    background = torch.zeros(*mask.shape, 3, dtype=torch.uint8)
    cells = vae.decode_cells(latents, torch.from_numpy(np.argwhere(mask)), background)
    torch.testing.assert_close(cells, expected.flatten(1, 2).transpose(0, 1), rtol=0, atol=0.01)

    cells.square().mean().backward()
    assert latents.grad.isfinite().all()
    assert latents.grad.abs().sum(dim=1).min() > 0
    assert not any(weight.requires_grad for weight in vae.model.parameters())


def test_cells_come_in_raster_order_over_the_page_and_blank_tiles_are_skipped(tmp_path):
    vae, pixels = load("tiny", tmp_path), page(2, 3)
    tiles = [[pixels[y : y + 256, x : x + 256] for x in (0, 256, 512)] for y in (0, 256)]
    grids = [[vae.encode(tile, full_mask(vae, tile)).reshape(16, 16, -1) for tile in row] for row in tiles]
    whole = np.concatenate([np.concatenate(row, axis=1) for row in grids])
    mask = np.random.default_rng(1).random((32, 48)) < 0.3
    mask[:16, 16:32] = mask[16:, :16] = False

    encoded = []
    vae.model.encoder.register_forward_pre_hook(lambda _, inputs: encoded.append(len(inputs[0])))
    assert np.array_equal(vae.encode(pixels, mask), whole[mask])
    assert sum(encoded) == 4
    assert vae.encode(pixels, np.zeros_like(mask)).shape == (0, 16)
    assert sum(encoded) == 4


@pytest.mark.parametrize("shape", FAMILIES)
def test_a_tile_has_the_same_bits_whatever_shares_its_batch(shape, tmp_path):
    vae, pixels = load(shape, tmp_path, batch=2), page(1, 2)
    mask = full_mask(vae, pixels)
    together = vae.encode(pixels, mask).reshape(*mask.shape, -1)
    mask[:, : len(mask)] = False
    shapes = set()
    vae.model.encoder.register_forward_pre_hook(lambda _, inputs: shapes.add(len(inputs[0])))
    assert vae.encode(pixels, mask).tobytes() == together[mask].tobytes()
    assert shapes == {2}


@pytest.mark.parametrize("shape", FAMILIES)
def test_bf16_stays_close_to_fp32(shape, tmp_path):
    exact, fast, tile = load(shape, tmp_path), load(shape, tmp_path, torch.bfloat16), page()
    expected, latents = (vae.encode(tile, full_mask(vae, tile)).astype(float) for vae in (exact, fast))
    assert 0 < np.linalg.norm(latents - expected) < 0.05 * np.linalg.norm(expected)


def test_convolutions_run_channels_last(tmp_path):
    vae, tile, layouts = load("kl", tmp_path), page(), []
    vae.model.encoder.conv_out.register_forward_hook(
        lambda _, inputs, output: layouts.append(output.is_contiguous(memory_format=torch.channels_last))
    )
    vae.encode(tile, full_mask(vae, tile))
    assert layouts == [True]


def test_the_batch_shrinks_until_it_fits_in_memory(tmp_path):
    vae, pixels = load("tiny", tmp_path, batch=4), page(1, 3)
    mask = full_mask(vae, pixels)
    expected, tried, room = vae.encode(pixels, mask), [], 1

    def allocate(_, inputs):
        tried.append(len(inputs[0]))
        if len(inputs[0]) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")

    vae.model.encoder.register_forward_pre_hook(allocate)
    np.testing.assert_allclose(vae.encode(pixels, mask), expected, rtol=2e-3, atol=2e-4)
    assert tried == [4, 2, 1, 1, 1]
    room = 0
    with pytest.raises(VaeError, match="fewer --workers"):
        vae.encode(pixels, mask)
    room = 4
    assert np.array_equal(vae.encode(pixels, mask), expected)
    assert tried[-1] == 4


@pytest.mark.parametrize("factor", [1e9, float("nan")])
def test_latents_that_float16_cannot_hold_fail_the_page(factor, tmp_path):
    vae, tile = load("tiny", tmp_path, scaling_factor=factor), page()
    with pytest.raises(NonFiniteLatents):
        vae.encode(tile, full_mask(vae, tile))


def test_dropped_cells_are_decoded_as_paper_of_their_colour(tmp_path):
    vae, pixels = load("tiny", tmp_path), np.full((256, 512, 3), (40, 90, 200), np.uint8)
    everything = full_mask(vae, pixels)
    latents = torch.from_numpy(vae.encode(pixels, everything))
    pos_2d, background = torch.from_numpy(np.argwhere(everything)), torch.tensor(pixels[::16, ::16])
    expected = vae.decode_cells(latents, pos_2d, background)

    kept = torch.tensor([300, 7, 52, 511])
    background[tuple(pos_2d[kept].T)] = 0
    cells = vae.decode_cells(latents[kept], pos_2d[kept], background)
    torch.testing.assert_close(cells, expected[kept], rtol=0, atol=0.005)
    assert vae.decode_cells(latents[:0], pos_2d[:0], background).shape == (0, 3, 16, 16)

    image = decode_page(vae, latents[kept].numpy(), pos_2d[kept].numpy(), background.numpy(), (500, 250))
    assert (image.size, image.getpixel((0, 0))) == ((500, 250), (40, 90, 200))


def test_a_trainers_autocast_and_generator_are_left_out_of_it(tmp_path):
    folder = save_tiny_vae("tiny", tmp_path)
    state = torch.get_rng_state()
    vae = load_vae(folder)
    assert torch.equal(torch.get_rng_state(), state)
    inputs = torch.ones(1, 16), torch.tensor([[3, 4]]), torch.full((16, 16, 3), 255, dtype=torch.uint8)
    with torch.autocast("cpu", torch.float16):
        cast = vae.decode_cells(*inputs)
    assert torch.equal(cast, vae.decode_cells(*inputs))


@pytest.mark.parametrize(
    "options", [{"max_shard_size": "20KB"}, {"variant": "fp16"}, {"safe_serialization": False}]
)
def test_every_way_of_saving_loads_the_same_weights(options, tmp_path):
    tiny_vae("tiny").save_pretrained(tmp_path / "saved", **options)
    vae = DiffusersVae(locate_vae(tmp_path / "saved"), dtype=torch.float32)
    torch.testing.assert_close(vae.model.state_dict(), tiny_vae("tiny").state_dict(), rtol=0, atol=0)


def test_attention_weights_load_under_their_old_names(tmp_path):
    weights = load_file(f"{save_tiny_vae('kl', tmp_path)}/{WEIGHTS}")
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        weights = {name.replace(new, old): value.clone() for name, value in weights.items()}
    save_file(weights, tmp_path / WEIGHTS, metadata={"format": "pt"})
    vae = DiffusersVae(locate_vae(tmp_path), dtype=torch.float32)
    torch.testing.assert_close(vae.model.state_dict(), tiny_vae("kl").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers_per_block": 2}, "missing, such as"),
        ({"latent_channels": 8}, "of another shape"),
        ({"mid_block_add_attention": False}, "not in the model"),
        ({"down_block_types": ["Nonsense"] * 4}, "cannot be loaded"),
        ({"latents_mean": [0, 0], "latents_std": [1, 1]}, "fix its config"),
        ({"scaling_factor": "n/a"}, "not a number"),
        ({"_class_name": "AutoencoderTiny"}, "must come from the same model"),
    ],
)
def test_weights_that_do_not_fit_the_config_never_load(changes, message, tmp_path):
    save_tiny_vae("kl", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(VaeError, match=message):
        load_vae(tmp_path)


def test_a_missing_shard_of_the_weights_is_refused(tmp_path):
    tiny_vae("tiny").save_pretrained(tmp_path, max_shard_size="20KB")
    next(tmp_path.glob("*-00002-of-*")).unlink()
    with pytest.raises(VaeError, match="lacks its weights"):
        load_vae(tmp_path)


@pytest.mark.parametrize(
    ("shape", "changes", "message"), [("kl", {"in_channels": 1}, "RGB"), ("dc64", {}, "per 64 px")]
)
def test_a_vae_that_cannot_take_pages_is_refused(shape, changes, message, tmp_path):
    with pytest.raises(VaeError, match=message):
        load(shape, tmp_path, **changes)


def test_moving_needs_no_files_and_undoes_rounding(tmp_path):
    moved, tile = load("kl", tmp_path / "b", torch.bfloat16), page()
    shutil.rmtree(tmp_path / "b")
    assert moved.to("cpu:0") is moved
    mask = full_mask(moved, tile)
    expected = load("kl", tmp_path / "c", moved.dtype).encode(tile, mask)
    assert np.array_equal(moved.encode(tile, mask), expected)
    assert not any(weight.requires_grad for weight in moved.model.parameters())


@pytest.mark.parametrize("shape", FAMILIES)
def test_the_trainer_takes_a_step_with_the_pixel_loss(shape, tmp_path):
    vae = save_tiny_vae(shape, tmp_path / "vae")
    dataset = tiny.save_dataset(tmp_path / "pages", documents=2, pages=1, vae=vae)
    sections = {
        "stages": [{"kind": "warmup", "steps": 1}],
        "objective": {"pixel_tiles": 1},
        "data": {"cache": str(tmp_path / "cache")},
    }
    values = tiny.settings(tiny.save_llm("llama", tmp_path / "llm"), dataset, tmp_path / "run", **sections)
    run = train(TrainConfig.model_validate(values)).output
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    (step,) = (line for line in lines if line["event"] == "train")
    assert 0 < step["loss_pix"] < np.inf
    assert 0 < step["grad_norm"] < np.inf
