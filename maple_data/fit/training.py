"""The page VAE's loss and training loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from maple_core.terminal import progress
from maple_data.fit.batches import batch_sampler
from maple_data.fit.patches import Patches
from maple_data.vae.interface import VaeError
from maple_data.vae.page_network import PageNetwork

MAX_LATENT_NOISE = 0.25
"""The largest deviation of the noise added to a cell's latents. Most cells get far less."""
_WARM_UP = 0.03


@dataclass(frozen=True)
class Schedule:
    """Training ends after `seconds`, or after `steps` if those are given and come sooner."""

    seconds: float
    learning_rate: float
    batch: int
    steps: int | None = None


def train(network: PageNetwork, patches: Patches, schedule: Schedule, device: torch.device) -> int:
    """Train `network` in place, leave it on `device`, and return the number of steps taken.

    Randomness comes from torch's global generator.
    """
    network.to(device).requires_grad_(True)
    rate = torch.zeros((), device=device)
    # A CUDA graph points into tensors that only `eager_step` keeps alive.
    eager_step = _make_step(network, patches, schedule, rate)
    step = _as_cuda_graph(eager_step) if device.type == "cuda" else eager_step

    start, steps, done = time.monotonic(), 0, 0.0
    with progress("Training", 100, "%") as meter:
        while done < 1:
            rate.fill_(min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)))
            error = step()
            steps += 1
            if not error.isfinite():
                raise VaeError(f"Training diverged at step {steps}. Try a lower learning rate.")
            by_steps = steps / schedule.steps if schedule.steps else 0
            before, done = done, min(max((time.monotonic() - start) / schedule.seconds, by_steps), 1)
            if percent := int(100 * done) - int(100 * before):
                meter.advance(percent, f"step {steps:,}, {-10 * error.log10():.1f} dB")
    return steps


def vae_loss(network: PageNetwork, grey: Tensor, colour: Tensor) -> tuple[Tensor, Tensor]:
    """The loss on ink [N, 1, AREA] and [M, 3, AREA], and the mean squared error within it.

    The posterior is Gaussian about the encoder's output, with a random, not a learnt, deviation.
    """
    latents = torch.cat((network.encode_grey(grey[:, 0]), network.encode_colour(colour))).float()
    deviation = MAX_LATENT_NOISE * torch.rand_like(latents[:, :1]) ** 4
    decoded = network.decoder(latents + deviation * torch.randn_like(latents))

    target = torch.cat((grey.expand(-1, 3, -1), colour))
    # Decoded pixels are clamped in use, so overshooting a white or black target is not an error.
    clamped = ((target <= 0) & (decoded < 0)) | ((target >= 1) & (decoded > 1))
    error = torch.where(clamped, 0, decoded - target).square().mean((1, 2))
    # The square root keeps cells that cannot be reconstructed, such as grain, from outweighing text.
    reconstruction = (error + 1e-3).sqrt().mean()

    # In place of a KL term, which would trade detail away: each channel is held to zero mean and
    # unit variance over the batch, and values beyond 4 are penalised.
    moments = latents.mean(0).square().mean() + (latents.var(0) - 1).square().mean()
    outliers = (latents.abs() - 4).relu().square().mean()
    return reconstruction + 0.02 * moments + 0.05 * outliers, error.mean().detach()


def _make_step(
    network: PageNetwork, patches: Patches, schedule: Schedule, rate: Tensor
) -> Callable[[], Tensor]:
    """One optimiser step, at `rate` times the learning rate, that returns the batch's error."""
    cuda = rate.is_cuda
    draw = batch_sampler(patches, schedule.batch, rate.device)
    parameters = list(network.parameters())
    optimisers = _optimisers(parameters, schedule.learning_rate, cuda)

    def loss() -> tuple[Tensor, Tensor]:
        grey, colour = draw()
        with torch.autocast("cuda", torch.bfloat16, enabled=cuda, cache_enabled=False):
            return vae_loss(network, grey, colour)

    compute = torch.compile(loss) if cuda else loss

    def step() -> Tensor:
        network.zero_grad()
        value, error = compute()
        value.backward()
        with torch.no_grad():
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            # A CUDA graph freezes Muon's learning rate. So take a full step and undo part of it,
            # which equals a lower rate and lets a tensor hold the schedule.
            before, undone = [parameter.clone() for parameter in parameters], 1 - rate
            for optimiser in optimisers:
                optimiser.step()
            for parameter, old in zip(parameters, before, strict=True):
                parameter.lerp_(old, undone)
        return error

    return step


def _optimisers(parameters: list[torch.nn.Parameter], lr: float, cuda: bool) -> list[torch.optim.Optimizer]:
    """Muon for the matrices on a GPU. It works in bfloat16, which most CPUs only emulate."""
    if not cuda:
        return [torch.optim.Adam(parameters, lr, betas=(0.9, 0.99), fused=True)]
    matrices = [p for p in parameters if p.ndim == 2]
    biases = [p for p in parameters if p.ndim != 2]
    return [
        torch.optim.Muon(matrices, lr, weight_decay=0.03, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(biases, lr, betas=(0.9, 0.99), fused=True, capturable=True),
    ]


def _as_cuda_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Record the step once. Its hundreds of small kernels take longer to launch than to run."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # Compiles, and allocates the optimisers' state.
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        error = step()

    def replay() -> Tensor:
        graph.replay()
        return error

    return replay
