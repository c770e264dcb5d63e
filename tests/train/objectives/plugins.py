"""Objectives as a user would write them, some with the mistakes that a user would make."""

import numpy as np
import torch
from torch import nn

from maple_train import Objective
from maple_train.data.sequences import Sequences
from maple_train.objectives.masked import Masked


class Denoise(Objective):
    """Has its own batch, two losses with different counts, a frozen layer and a repeated block."""

    loss_weights = {"clean": 1.0, "row": 0.25}  # noqa: RUF012

    class Options(Objective.Options):
        width: int = 8
        every: int = 2
        torch_noise: float = 0

    def __init__(self, setup):
        super().__init__(setup)
        self.frozen = nn.Linear(setup.channels, self.options.width).requires_grad_(False)
        self.embed = nn.Linear(self.options.width, setup.embedding_width)
        self.head = nn.Linear(setup.hidden_width, setup.channels + 1)

    def blocks(self):
        return [self.head]

    def count_tokens(self, cells, tiles):
        return -(-cells // self.options.every)

    def lay_out(self, segments):
        latents = [s.page.latents[s.cells[:: self.options.every]].astype(np.float32) for s in segments]
        noise = [
            s.random.standard_normal(z.shape, np.float32) for s, z in zip(segments, latents, strict=True)
        ]
        return {
            "latents": torch.from_numpy(np.concatenate(latents)),
            "noise": torch.from_numpy(np.concatenate(noise)),
            "last_rows": torch.tensor([s.page.pos_2d[s.cells[-1], 0] / 32 for s in segments]),
            "sequences": Sequences.of(map(len, latents)),
        }

    def count_targets(self, batch):
        return {"clean": len(batch["latents"]), "row": len(batch["last_rows"])}

    def losses(self, model, batch):
        clean = self.standardise(batch["latents"])
        noisy = clean + batch["noise"] + self.options.torch_noise * torch.randn_like(clean)
        out = self.head(model.backbone.hidden_states(self.embed(self.frozen(noisy)), batch["sequences"]))
        last = out[batch["sequences"].bounds[1:] - 1, -1]
        return {
            "clean": (out[:, :-1] - clean).square().mean(1),
            "row": (last - batch["last_rows"]).square().sum(),
        }


class EveryOtherCell(Masked):
    def count_hidden(self, cells):
        return (cells + 1) // 2

    def choose_targets(self, segment):
        return np.arange(len(segment.cells)) % 2 == 0


class MaskedWithPenalty(Masked):
    loss_weights = {"diff": 1.0, "pix": 0.2, "size": 0.05}  # noqa: RUF012

    def count_targets(self, batch):
        return super().count_targets(batch) | {"size": len(batch.predicted)}

    def losses(self, model, batch):
        return super().losses(model, batch) | {"size": self.conditions(model, batch).square().mean(1)}


class LightRow(Denoise):
    loss_weights = {"clean": 1.0, "row": 0.01}  # noqa: RUF012


class Miscounted(Denoise):
    def count_targets(self, batch):
        return {"clean": 1, "row": 1}


class Misnamed(Denoise):
    def losses(self, model, batch):
        return {"claen": super().losses(model, batch)["clean"]}


class Reserved(Denoise):
    loss_weights = {"ce": 1.0}  # noqa: RUF012


class Unfinished(Objective):
    pass
