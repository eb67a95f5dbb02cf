"""Register functions as torch operators, which autograd and ``torch.compile`` then treat as single steps."""

from collections.abc import Callable
from typing import Any

import torch

# `torch.library.custom_op` would import the compiler on the first call, which takes seconds.
_LIBRARY = torch.library.Library("mmfuse", "DEF")


def define(
    schema: str,
    function: Callable[..., Any],
    shapes: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    save: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """Make an operator in ``torch.ops.mmfuse``. ``shapes`` returns empty tensors like the function's results."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mmfuse::{name}", shapes, lib=_LIBRARY)
    torch.library.register_autograd(f"mmfuse::{name}", backward or _refuse, setup_context=save, lib=_LIBRARY)
    operator: Callable[..., Any] = getattr(torch.ops.mmfuse, name).default
    return operator


def _refuse(*_: Any) -> None:
    raise NotImplementedError('second derivatives of attention need backend="reference"')
