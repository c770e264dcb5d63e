import dataclasses

import numpy as np
import pytest
import torch

from maple_data import open_dataset
from maple_train.data.pages import Segment, tile_of_cells
from maple_train.model.sampling import patch_embeddings, reconstruct
from maple_train.objectives.diffusion import page_to_latents
from maple_train.training.export import load_model
from maple_train.training.folder import open_snapshot
from tests.train import tiny


@pytest.fixture(scope="module")
def model(trained_run, page_dataset):
    model, _ = load_model(open_snapshot(trained_run))
    model.objective.setup = dataclasses.replace(model.objective.setup, vae=open_dataset(page_dataset).vae)
    return model


def first_page(model, dataset):
    page = dataset[0]
    return model.objective.lay_out(
        [Segment(page, page.pos_1d, tile_of_cells(page, 16), np.random.default_rng(0))]
    )


def test_the_llm_is_given_inputs_of_the_size_of_its_token_embeddings(model, page_dataset):
    _, u_tilde = page_to_latents(model.visual, first_page(model, open_dataset(page_dataset)))
    ratio = u_tilde.square().mean().sqrt() / model.llm.get_input_embeddings().weight.square().mean().sqrt()
    assert 0.7 < ratio < 1.4


def test_the_pixel_loss_reaches_every_trained_part_through_the_frozen_vae(model, page_dataset):
    dataset = open_dataset(page_dataset)
    pixel_loss = model.objective.losses(model, first_page(model, dataset))["pix"]
    parts = [model.visual.embed, model.llm.model.layers[0].mlp.up_proj, model.visual.head.out]
    assert all(
        gradient.any() for gradient in torch.autograd.grad(pixel_loss, [part.weight for part in parts])
    )


@pytest.mark.parametrize("images", [False, True])
@torch.no_grad()
def test_a_perfect_estimate_leaves_only_the_vaes_own_error_against_kept_pixels(model, tmp_path, images):
    dataset = open_dataset(tiny.save_dataset(tmp_path / "pages", documents=1, pages=1, images=images))
    batch, page = first_page(model, dataset), dataset[0]
    # At time zero the noisy latent is the clean one, and so is the estimate.
    batch = dataclasses.replace(batch, time=torch.zeros_like(batch.time))
    expected = 0.0
    for row, column in page.pos_2d[batch.predicted] * 16 if images else ():
        window = np.s_[row : row + 16, column : column + 16]
        expected += np.mean(
            (np.asarray(dataset.decode(page))[window] / 127.5 - page.image[window] / 127.5) ** 2
        )
    assert float(model.objective.losses(model, batch)["pix"]) == pytest.approx(expected, rel=0.1, abs=1e-4)


def test_samples_are_made_from_noise_and_owe_nothing_to_the_hidden_cells(model, page_dataset):
    dataset = open_dataset(page_dataset)
    page = dataset[4]
    drawn = reconstruct(model, dataset.vae, page, seed=3)
    spoiled = dataclasses.replace(page, latents=np.where(drawn.hidden[:, None], 9, page.latents))

    assert drawn.hidden.sum() == round(0.7 * len(page.latents))
    assert drawn.original.size == drawn.masked.size == drawn.sampled.size == page.size
    np.testing.assert_array_equal(drawn.latents[~drawn.hidden], page.latents[~drawn.hidden])
    np.testing.assert_array_equal(reconstruct(model, dataset.vae, spoiled, seed=3).latents, drawn.latents)
    assert not np.array_equal(reconstruct(model, dataset.vae, page, seed=4).hidden, drawn.hidden)


def test_every_cell_has_a_patch_embedding_that_depends_on_its_latent(model, page_dataset):
    page = open_dataset(page_dataset)[2]
    changed = page.latents.copy()
    changed[5] += 1
    before, after = (patch_embeddings(model, p) for p in (page, dataclasses.replace(page, latents=changed)))
    assert before.shape == patch_embeddings(model, page, positions=False).shape == (len(page.latents), 32)
    assert (after - before).norm(dim=1).argmax() == 5
