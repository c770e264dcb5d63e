"""Loading a user's own code, named as `module:Name`."""

import os
import pkgutil
import sys
from typing import Any

from maple_core.errors import UsageError


def load_plugin(name: str) -> Any:
    """The object that `module:Name` names. The module is installed, or lies in the working directory."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Last, so that a stray file cannot replace an installed package.
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UsageError(
            f"{name} cannot be loaded: {error}. Write it as module:Name, for a module that is installed "
            "or lies in the working directory."
        ) from None
