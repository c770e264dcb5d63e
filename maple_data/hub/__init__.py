"""Publishing a dataset on the Hugging Face hub. Reading one back is `open_dataset("hf://datasets/...")`."""

from maple_data.hub.errors import HubError
from maple_data.hub.push import push
from maple_data.hub.report import PushReport

__all__ = ["HubError", "PushReport", "push"]
