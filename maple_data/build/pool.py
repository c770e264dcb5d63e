"""Workers as Ray actors: one job each at a time, and a new actor for any that dies or stalls."""

import contextlib
import dataclasses
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from maple_core.errors import MapleError
from maple_data.build.cluster import connect
from maple_data.build.worker import Setup, VaeFacts, Worker
from maple_data.vae import PAGE_KIND

logger = logging.getLogger(__name__)

Job = TypeVar("Job")

_ATTEMPTS = 5
_WORKERS_PER_GPU = 4
_STALL_SECONDS = 1800
_PATIENCE_SECONDS = 30


@dataclass
class _Call:
    actor: Any
    started: float
    attempt: int
    job: Any = None
    """None for the call that starts the worker."""


class Pool:
    def __init__(self, setup: Setup) -> None:
        import ray

        # Ray shows each worker its own GPU alone, so there it has no number.
        config = setup.config.model_copy(update={"device": setup.config.device.partition(":")[0]})
        self._ray, self._setup = ray, dataclasses.replace(setup, config=config)
        self.size, resources = _capacity(setup, ray.cluster_resources())
        self._class = ray.remote(Worker).options(scheduling_strategy="SPREAD", **resources)
        self._idle: list[Any] = []
        self._calls: dict[Any, _Call] = {}
        self._again: deque[_Call] = deque()
        self._facts: list[VaeFacts] = []

    def start(self) -> VaeFacts:
        """Start the workers. Raises if one cannot load the VAE or reach the output."""
        for _ in range(self.size):
            self._spawn(attempt=1)
        # Wait for all, so that a node that cannot reach the output is found now. On a busy cluster
        # some are never placed: they join when they are.
        deadline, warned = time.monotonic() + _PATIENCE_SECONDS, False
        while self._calls and not (self._facts and time.monotonic() > deadline):
            self._poll()
            if not self._facts and not warned and time.monotonic() > deadline:
                logger.info("Waiting for Ray to start a worker.")
                warned = True
        return self._facts[0]

    def run(self, method: str, take: Callable[[], Job | None], *arguments: Any) -> Iterator[tuple[Job, Any]]:
        """(job, result) of `Worker.method(*arguments, job)`, until `take` gives None and all are back."""

        def fill() -> None:
            while self._idle:
                earlier = self._again.popleft() if self._again else None
                job = earlier.job if earlier else take()
                if job is None:
                    return
                actor = self._idle.pop()
                call = _Call(actor, time.monotonic(), earlier.attempt + 1 if earlier else 1, job)
                self._calls[getattr(actor, method).remote(*arguments, job)] = call

        while True:
            fill()
            busy = any(call.job is not None for call in self._calls.values())
            if self._idle and not busy:
                return
            if finished := self._poll():
                fill()  # Before the caller commits the result, so that no worker waits for the driver.
                yield finished

    def close(self) -> None:
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.get([actor.stop.remote() for actor in self._idle], timeout=5)
        for actor in self._idle + [call.actor for call in self._calls.values()]:
            self._ray.kill(actor)

    def _spawn(self, attempt: int) -> None:
        actor = self._class.remote()
        self._calls[actor.start.remote(self._setup)] = _Call(actor, time.monotonic(), attempt)

    def _poll(self) -> tuple[Any, Any] | None:
        """Wait up to a second for one call to end. Returns its job and result, if it was a job's."""
        errors = self._ray.exceptions
        ready, _ = self._ray.wait(list(self._calls), timeout=1)
        if not ready:
            # The renderer has a deadline for each page. This one is for a hung mount or a frozen node.
            limit = _STALL_SECONDS + 5 * self._setup.config.page_timeout
            for reference, call in list(self._calls.items()):
                if call.job is not None and time.monotonic() > call.started + limit:
                    self._replace(self._calls.pop(reference), "it stopped answering")
            return None
        call = self._calls.pop(ready[0])
        try:
            result = self._ray.get(ready[0])
        except errors.RayTaskError as error:
            self._ray.kill(call.actor)
            if isinstance(error.cause, MapleError):
                raise error.cause from None
            raise
        except errors.RayError as error:
            self._replace(call, str(error).strip().splitlines()[-1])
            return None
        self._idle.append(call.actor)
        if call.job is None:
            self._facts.append(result)
            return None
        return call.job, result

    def _replace(self, call: _Call, cause: str) -> None:
        self._ray.kill(call.actor)
        if call.attempt >= _ATTEMPTS:
            raise MapleError(
                f"{_ATTEMPTS} workers in a row died on the same task ({cause}). If memory is short, lower "
                "--workers; on a cluster, install maple-pretrain[data] on every node. Finished work is kept."
            )
        logger.warning("A worker was lost. Another takes over its work.")
        self._spawn(call.attempt + 1 if call.job is None else 1)
        if call.job is not None:
            self._again.append(call)


def _capacity(setup: Setup, cluster: dict[str, float]) -> tuple[int, dict[str, float]]:
    """How many workers to start, and what each asks of Ray."""
    config, cpus, gpus = setup.config, max(int(cluster.get("CPU", 1)), 1), int(cluster.get("GPU", 0))
    memory = 1e9 if setup.vae.kind == PAGE_KIND else 2.5e9
    most = min(cpus, max(int(cluster["memory"] / memory), 1)) if "memory" in cluster else cpus
    on_gpu = config.device.startswith("cuda")
    if on_gpu and not gpus:
        raise MapleError(f"--device {config.device} needs a GPU, and Ray sees none. Use --device cpu.")
    workers = config.workers or (min(most, gpus * _WORKERS_PER_GPU) if on_gpu else most)
    # More workers than cores share them. A cluster may grow instead, so there each asks for a whole one.
    resources = {
        "num_cpus": 1 if config.ray_address or workers <= cpus else math.floor(cpus / workers * 100) / 100
    }
    if on_gpu:
        resources["num_gpus"] = math.floor(100 / math.ceil(workers / gpus)) / 100
    return workers, resources


def count_workers(setup: Setup) -> int:
    """How many workers a build would start."""
    if setup.config.workers:
        return setup.config.workers
    with connect(setup.config.ray_address, setup.config.device):
        import ray

        return _capacity(setup, ray.cluster_resources())[0]


@contextlib.contextmanager
def open_pool(setup: Setup) -> Iterator[tuple[Pool, VaeFacts]]:
    with connect(setup.config.ray_address, setup.config.device), contextlib.closing(Pool(setup)) as pool:
        yield pool, pool.start()
