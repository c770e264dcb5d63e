"""What the benchmarks share: the machine's name, tables, and timing a command with its memory."""

import contextlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def corpus_folder() -> Path | None:
    data = os.environ.get("MAPLE_TEST_DATA")
    return Path(data, "corpus") if data else None


@dataclass(frozen=True)
class Measured:
    result: dict[str, Any]
    seconds: float
    driver_mb: float
    worker_mb: float
    """The peak resident memory of any worker together with its renderer."""
    worker_cpu_seconds: list[float]
    cpu_seconds: float
    """Of all processes, each up to its last sample."""


def measure(arguments: Sequence[str | Path], interval: float = 0.5) -> Measured:
    """Run Python with `arguments`, which must print one JSON object. Samples are `interval` seconds apart."""
    driver_mb = worker_mb = 0.0
    cpu: dict[int, float] = {}
    worker_cpu: dict[int, float] = {}
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        with psutil.Popen([sys.executable, *map(str, arguments)], stdout=output) as driver:
            while True:
                with contextlib.suppress(psutil.TimeoutExpired):
                    code = driver.wait(interval)
                    break
                with contextlib.suppress(psutil.NoSuchProcess):
                    driver_mb = max(driver_mb, driver.memory_info().rss / 1e6)
                    for process in [driver, *driver.children(recursive=True)]:
                        cpu[process.pid] = sum(process.cpu_times()[:2])
                        if process.name().startswith("ray::Worker"):
                            family = [process, *process.children()]
                            worker_mb = max(worker_mb, sum(p.memory_info().rss for p in family) / 1e6)
                            worker_cpu[process.pid] = sum(sum(p.cpu_times()[:2]) for p in family)
        seconds = time.perf_counter() - start
        if code:
            raise subprocess.CalledProcessError(code, driver.args)
        output.seek(0)
        result = json.loads(output.read().splitlines()[-1])
    return Measured(result, seconds, driver_mb, worker_mb, list(worker_cpu.values()), sum(cpu.values()))


def measure_build(pdfs: Path, out: Path, *options: str | Path, interval: float = 0.5) -> Measured:
    return measure(["-m", "maple_data", "build", "--pdfs", pdfs, "--out", out, "--json", *options], interval)
