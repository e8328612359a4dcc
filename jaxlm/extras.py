"""Optional dependencies."""

import importlib.util

from jaxlm.errors import UserError

_MODULES = {"eval": "lm_eval", "s3": "s3fs"}


def require_extra(name: str, purpose: str) -> None:
    if importlib.util.find_spec(module := _MODULES.get(name, name)) is None:
        raise UserError(f"{purpose} needs {module}. Add it with: pip install 'jaxlm[{name}]'")
