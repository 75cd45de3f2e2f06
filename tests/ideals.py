"""Holds a declared op to its ideal."""

from functools import partial

import torch

import meshtwin as ttnn
from examples import DEVICES, INTEGERS, found, instantiated, mapped, random_values, spread
from helpers import TILE, semaphores
from meshtwin.ops._define.ideals import ideal_result

# The relative error that a few roundings to each dtype leave.
ROUNDING = {ttnn.float32: 1e-6, ttnn.bfloat16: 0.005, ttnn.bfloat8_b: 0.02, ttnn.bfloat4_b: 0.25}
WORST_VALUE = 6  # times the bound of the whole


def stacked(tensor):
    parts = torch.stack([ttnn.to_torch(each) for each in ttnn.get_device_tensors(tensor)])
    return parts.long() if tensor.dtype in INTEGERS else parts.double()


def all_values(result):
    return [stacked(each) for each in found(result, ttnn.Tensor)]


def same(these, those):
    return len(these) == len(those) and all(map(torch.equal, these, those))


class Trial:
    """An example on a mesh, with other values on each device. `dtype` is that of the tensors that leave theirs open."""

    def __init__(self, declaration, example, mesh, dtype):
        self.declaration, self.mesh, self.dtype, self.inputs = declaration, mesh, dtype, []
        self.call = instantiated(example, self._input, semaphores(mesh, 8))

    def _random(self, like):
        values = random_values(like, self.mesh.get_num_devices())
        return spread(self.mesh, values, like.dtype or self.dtype, like.layout)

    def _input(self, like):
        self.inputs.append((like, ttnn.to_device(self._random(like), self.mesh, like.memory_config)))
        return self.inputs[-1][1]

    def refill(self, seed):
        torch.manual_seed(seed)
        ttnn.synchronize_device(self.mesh)  # a collective without a barrier may then use its buffer again
        for like, tensor in self.inputs:
            ttnn.copy_host_to_device_tensor(self._random(like), tensor)

    def run(self, **more):
        return self.declaration.function(*self.call.given, **self.call.named | more)

    def ideal(self):
        """Each result's parts, stacked, from what the inputs hold now."""
        call, ideal = mapped(self.call, ttnn.Tensor, stacked), partial(ideal_result, self.declaration)
        if self.declaration.across_devices:
            return found(ideal(*call.given, **call.named), torch.Tensor)
        results = []
        for device in range(self.mesh.get_num_devices()):
            given, named = mapped(call, torch.Tensor, lambda parts, device=device: parts[device])
            results.append(found(ideal(*given, **named), torch.Tensor))
        return [torch.stack(each) for each in zip(*results, strict=True)]

    def check(self):
        expected = self.ideal()  # first, since the op may work in place
        result = self.run()
        overwritten = [self.call.named.get(name) for name in self.declaration.overwrites]
        for tensor, ideal in zip(found((result, overwritten), ttnn.Tensor), expected, strict=True):
            _check_close(tensor, ideal.double(), self.declaration.error)
        return result


def first_trial(declaration, open_mesh):
    """Its first example in bfloat16, on a new ring."""
    room = {"trace_region_size": 1 << 20, "l1_small_size": 1 << 15}
    mesh = open_mesh(1, declaration.devices or DEVICES, "FABRIC_1D_RING", **room)
    return Trial(declaration, declaration.examples[0], mesh, ttnn.bfloat16)


def _check_close(tensor, ideal, error):
    """What the dtype holds must be met exactly. Else the bound holds for the whole, and a wider one for each value."""
    actual = stacked(tensor).double()
    assert actual.shape == ideal.shape, f"the shape is {actual.shape}, and the ideal's {ideal.shape}"
    if tensor.dtype in INTEGERS or _holds(tensor.dtype, ideal):
        assert torch.equal(actual, ideal), f"{(actual != ideal).sum()} values differ from the ideal's"
        return
    bound, typical, off = ROUNDING[tensor.dtype] + error, ideal.square().mean().sqrt(), (actual - ideal).abs()
    whole, worst = off.norm() / ideal.norm(), (off / (ideal.abs() + typical)).max()
    assert whole <= bound, f"it is {whole:.2g} from the ideal, where {bound:.2g} is allowed"
    assert worst <= WORST_VALUE * bound, f"one value is {worst:.2g} from the ideal"


def _holds(dtype, values):
    return torch.equal(ttnn.to_torch(ttnn.from_torch(values.float(), dtype, layout=TILE)).double(), values)
