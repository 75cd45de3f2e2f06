"""The traffic of tokens, in PyTorch. Each function takes and gives the parts of all the mesh's devices, stacked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from meshtwin.ops.ccl.rules.orders import Chain, lines
from meshtwin.spec import MeshShape


def _places(devices: int, mesh: MeshShape | None, axis: int | None) -> Iterator[tuple[Chain, int, int]]:
    """Each device's line, its place there, and its number."""
    for line in [tuple(range(devices))] if mesh is None or axis is None else lines(mesh[0], mesh[1], axis):
        yield from ((line, place, device) for place, device in enumerate(line))


def _held(mapping: torch.Tensor, device: int) -> torch.Tensor:
    return mapping[device, 0, 0, :, device : device + 1].nonzero()[:, 0]


def dispatch(
    x: torch.Tensor,
    indices: torch.Tensor,
    mapping: torch.Tensor,
    output_tensors: Sequence[torch.Tensor] = (),
    output_concat_dim: int = 1,
    cluster_axis: int | None = None,
    mesh_shape: MeshShape | None = None,
) -> list[torch.Tensor]:
    tokens, metadata = {}, {}
    for line, _, device in _places(len(x), mesh_shape, cluster_axis):
        shape = [1, x.shape[1], x.shape[3], -1]
        shape[output_concat_dim] *= len(line)
        metadata[device], before = indices[[*line]].reshape(shape), output_tensors[0][device] if output_tensors else 0
        arrives = torch.isin(metadata[device].long(), _held(mapping, device)).any(-1, keepdim=True)
        tokens[device] = torch.where(arrives, x[[*line]].reshape(shape), before)
    return [torch.stack([each[device] for device in range(len(x))]) for each in (tokens, metadata)]


def combine(
    x: torch.Tensor,
    metadata: torch.Tensor,
    mapping: torch.Tensor,
    local_reduce: bool = False,
    output_shard_dim: int = 1,
    output_tensor: torch.Tensor | None = None,
    cluster_axis: int | None = None,
    mesh_shape: MeshShape | None = None,
) -> torch.Tensor:
    places, (devices, _, users, rows, count) = [*_places(len(x), mesh_shape, cluster_axis)], metadata.shape
    shape = [devices, count, users, rows, x.shape[-1]]
    shape[output_shard_dim + 1] //= len(places[0][0])
    out = (x.new_zeros(shape) if output_tensor is None else output_tensor.clone()).flatten(2, 3)
    for line, _, device in places:
        waits = torch.ones(users * rows, dtype=torch.bool)
        for number, expert in enumerate(_held(mapping, device)[: None if local_reduce else x.shape[1]]):
            found = metadata[device].flatten(0, 2) == expert
            token = (found.any(-1) & waits).nonzero()[:, 0]
            home, answers = torch.tensor(line)[token // out.shape[2]], x[device, 0 if local_reduce else number]
            out[home, found[token].int().argmax(-1), token % out.shape[2]] = answers.flatten(0, 1)[token]
            waits[token] = not local_reduce
    return out.reshape(shape)


def routing_remap(
    weights: torch.Tensor, count: int, devices: int, cluster_axis: int, mesh_shape: MeshShape | None = None
) -> torch.Tensor:
    is_set, out = (weights != 0) | weights.signbit(), torch.zeros_like(weights)
    owner = (is_set.cumsum(-1) - 1) // (count // devices)
    for _, place, device in _places(len(weights), mesh_shape, cluster_axis):
        out[device] = weights[device].where(owner[device] == place, 0)
    return out


def token_remap(
    weights: torch.Tensor, mapping: torch.Tensor, metadata: torch.Tensor, reduction_size: int = 16
) -> list[torch.Tensor]:
    count, local, used = weights.shape[-1] // len(weights), [], []
    for device in range(len(weights)):
        experts = torch.cat([_held(mapping, device), torch.full([count], -1)])[:count]
        chosen = (metadata[device][..., None] == experts).any(-2)
        local.append(weights[device][..., experts].where(chosen, 0))
        used.append(chosen.reshape(1, 1, -1, reduction_size, count).any(-2).long())
    return [torch.stack(local), torch.stack(used)]
