"""Named tensors to and from safetensors files, whether each rank holds all of a tensor or some rows.

The files always hold whole tensors, so any number of ranks can read what any other number wrote.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from maple_core.errors import MapleError
from maple_train.training.world import World

_FILE_BYTES = 2**30


def write_tensors(folder: Path, stem: str, tensors: Mapping[str, Tensor], world: World) -> None:
    """Every rank must call this. They take turns to write a file, so none holds more than one in memory."""
    files: list[list[str]] = []
    size = _FILE_BYTES
    for name, tensor in tensors.items():
        if size + tensor.nbytes > _FILE_BYTES or not files:
            files, size = [*files, []], 0
        files[-1].append(name)
        size += tensor.nbytes
    non_finite = 0
    for first in range(0, len(files), world.size):
        mine = {}
        for rank, names in enumerate(files[first : first + world.size]):
            for name in names:
                tensor = tensors[name].detach()
                whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                if rank == world.rank:
                    non_finite += not whole.sum().isfinite()
                    mine[name] = whole.cpu().contiguous()
        if mine:
            try:
                save_file(mine, folder / f"{stem}-{first + world.rank:05}.safetensors")
            except SafetensorError as error:
                raise MapleError(
                    f"{folder} cannot be written ({error}). Free some disk space and run the same command "
                    "again."
                ) from None
    if world.sum({"non_finite": non_finite})["non_finite"]:
        raise MapleError(
            "Training has diverged: some weights are no longer finite, so they were not saved. Start a run "
            "with a lower learning rate; model.start_from can begin it at this run's last checkpoint."
        )


class StoredTensors:
    """The tensors of one stem, read one at a time."""

    def __init__(self, folder: Path, stem: str) -> None:
        try:
            files = [safe_open(path, "pt") for path in sorted(folder.glob(f"{stem}-*.safetensors"))]
        except SafetensorError as error:
            raise MapleError(f"{folder} is damaged ({error}). Delete it to use the one before.") from None
        self._file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def shapes(self, prefix: str) -> dict[str, list[int]]:
        """The shapes of the tensors of the module `prefix`, by their names within it."""
        names = (name for name in self._file_of if name.startswith(f"{prefix}."))
        return {name.partition(".")[2]: self._file_of[name].get_slice(name).get_shape() for name in names}

    @torch.no_grad()
    def read_into(self, name: str, tensor: Tensor) -> None:
        if not isinstance(tensor, DTensor):
            tensor.copy_(self._file_of[name].get_tensor(name))
            return
        # FSDP splits rows as torch.chunk does: each rank gets the rounded-up share, until none are left.
        mesh, rows = tensor.device_mesh, tensor.to_local()
        start = mesh.get_local_rank() * -(-len(tensor) // mesh.size())
        if len(rows):
            rows.copy_(self._file_of[name].get_slice(name)[start : start + len(rows)])
