"""Where a comparison attaches. It sees each public call whole, and each tensor that is uploaded or copied."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

follower: Any = None  # a reports.hook.Follower, while a comparison runs


def followed(function: Function) -> Function:
    """The function, as one call to a comparison, whatever ops it is made of."""

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if follower is not None:
            return follower.call(public, function, args, kwargs)
        return function(*args, **kwargs)

    return public  # type: ignore[return-value]
