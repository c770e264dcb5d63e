import os
from pathlib import Path

import pytest

# Set before any library reads them: tests reach nothing but loopback, model downloads aside.
os.environ.update(
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
    WANDB_MODE="offline",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def test_data():
    """The folder of real PDFs, benchmarks and LaTeX that is not part of the repository."""
    folder = os.environ.get("MAPLE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MAPLE_TEST_DATA does not name the folder of real test documents")
    return Path(folder).resolve()
