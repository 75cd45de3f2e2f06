"""Two tensor files, or two folders of them, bit by bit."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from meshtwin.host.files import load_tensor
from meshtwin.reports.distances import Distance, distance, total
from meshtwin.reports.golden import Handle, decoded
from meshtwin.runtime.tensor import Tensor
from meshtwin.text import counted, percent

SUFFIX = ".tensorbin"


@dataclass(frozen=True)
class FirstDifference:
    device: int
    index: list[int]  # within that device's part
    a: str  # the value, and its bits
    b: str


@dataclass(frozen=True)
class Difference:
    name: str
    verdict: str  # "same", "different", "unmatched" or "unreadable"
    detail: str
    values: int = 0  # that were compared, on all devices
    differing: int = 0
    error: float | None = None  # the norm of the difference over the norm of A
    first: FirstDifference | None = None


def differences(a: Path, b: Path) -> Iterator[Difference]:
    """Of folders, the `.tensorbin` files that have the same path within them."""
    for each in (a, b):
        if not each.exists():
            raise FileNotFoundError(f"there is no file or folder {str(each)!r}")
    if not (a.is_dir() and b.is_dir()):
        a, b = a / b.name if a.is_dir() else a, b / a.name if b.is_dir() else b
        yield _of_files(b.name, a, b)
        return
    ours, theirs = _files(a), _files(b)
    if not ours | theirs:
        raise ValueError(f"neither {str(a)!r} nor {str(b)!r} holds a {SUFFIX} file")
    for name in sorted(ours | theirs):
        if name in ours & theirs:
            yield _of_files(name, a / name, b / name)
        else:
            yield Difference(name, "unmatched", f"only in {a if name in ours else b}")


def _files(folder: Path) -> set[str]:
    def refuse(error: OSError) -> None:
        raise error

    paths: list[Path] = []
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        above = {each.resolve() for each in (Path(root), *Path(root).parents)}
        folders[:] = [each for each in folders if Path(root, each).resolve() not in above]  # a link may lead back
        paths += (Path(root, name) for name in names)
    return {each.relative_to(folder).as_posix() for each in paths if each.suffix.lower() == SUFFIX}


def _of_files(name: str, a: Path, b: Path) -> Difference:
    try:
        one, other = load_tensor(a), load_tensor(b)
    except (ValueError, OSError) as problem:
        return Difference(name, "unreadable", str(problem))
    unlike = [f"{what} {x} and {y}" for what, x, y in _facts(one, other) if x != y]
    if unlike:
        return Difference(name, "different", "; ".join(unlike))
    ours, theirs = decoded(Handle(one)), decoded(Handle(other))
    done: dict[tuple[int, int], tuple[int, Distance]] = {}
    first = None
    for device in sorted(ours):
        x, y = ours[device], theirs[device]
        if (id(x), id(y)) not in done:
            is_other = _bits(x) != _bits(y)
            count = int(is_other.sum())
            done[id(x), id(y)] = count, distance([y.float()], [x.float()]) if x.numel() else Distance()
            if count and first is None:
                at = int(is_other.reshape(-1).byte().argmax())
                index = [int(each) for each in torch.unravel_index(torch.tensor(at), x.shape)] if x.ndim else []
                first = FirstDifference(device, index, *(_shown(each.reshape(-1)[at]) for each in (x, y)))
    counts, distances = zip(*(done[id(ours[each]), id(theirs[each])] for each in ours), strict=True)
    values, differing, error = len(ours) * one.logical_volume(), sum(counts), total(distances).error
    if first is None:
        return Difference(name, "same", counted(values, "value"), values, 0, 0.0)
    detail = (
        f"{differing:,} of {counted(values, 'value')}, {percent(error)} apart; "
        f"the first is {first.index} on device {first.device}: {first.a} and {first.b}"
    )
    return Difference(name, "different", detail, values, differing, error, first)


def _facts(one: Tensor, other: Tensor) -> Iterator[tuple[str, object, object]]:
    """What must agree before values can. A layout or a memory config changes no value."""
    yield "shapes", list(one.shape), list(other.shape)
    yield "dtypes", one.dtype.name.lower(), other.dtype.name.lower()
    yield "devices", sorted(one.devices), sorted(other.devices)


def _bits(values: torch.Tensor) -> torch.Tensor:
    return values.view(torch.int32) if values.is_floating_point() else values


def _shown(value: torch.Tensor) -> str:
    return (
        f"{value.item():.9g} ({int(_bits(value)) & 0xFFFFFFFF:#010x})" if value.is_floating_point() else str(int(value))
    )
