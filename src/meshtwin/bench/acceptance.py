"""The shapes that Tenstorrent asks all_gather_matmul_async to pass, on a ring of eight chips."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

import meshtwin as ttnn
from meshtwin.bench.timing import seconds
from meshtwin.models.evaluate.stages import pcc, relative_error

DEVICES = 8
MIN_PCC = 0.99
_QUICK_PRODUCTS = 2**30  # on one device


class Case(NamedTuple):
    family: str
    m: int
    k: int
    n: int  # on one device
    weights: str
    cap: int  # on in0_block_w
    in_l1: bool = False
    bias: bool = False

    @property
    def quick(self) -> bool:
        return self.m * self.k * self.n <= _QUICK_PRODUCTS and self.k * self.n <= 2**24

    def __str__(self) -> str:
        extras = ", L1" * self.in_l1 + ", bias" * self.bias
        return f"{self.family} {self.m}x{self.k}x{self.n} {self.weights}, cap {self.cap}{extras}"


_SIZES_2D = [(32, 512, 1024, 2), (128, 4096, 1024, 16), (32, 16384, 1024, 16), (1024, 32768, 1024, 16)]
_SIZES_2D += [(2048, 8192, 1280, 8), (1024, 8192, 4096, 4)]
CASES = [
    *(Case("2D", m, k, n, "bfloat16", cap, bias=bias) for m, k, n, cap in _SIZES_2D for bias in (False, True)),
    Case("1D", 32, 512, 1024, "bfloat16", 2),
    Case("1D", 32, 8192, 4096, "bfloat4_b", 2),
    Case("1D", 32, 8192, 1280, "bfloat4_b", 2),
    Case("1D", 32, 8192, 1024, "bfloat8_b", 8, in_l1=True),
    Case("1D", 32, 8192, 1024, "bfloat8_b", 32, in_l1=True),
]


class Outcome(NamedTuple):
    gathered_exactly: bool
    pcc: float
    relative_error: float
    seconds: float

    @property
    def passed(self) -> bool:
        return self.gathered_exactly and self.pcc >= MIN_PCC


class Setup:
    """A case's operands on a mesh, and the two ways to multiply them."""

    def __init__(self, case: Case, mesh: ttnn.MeshDevice) -> None:
        generator = torch.Generator().manual_seed(0)
        self.x = torch.randn(1, 1, case.m, case.k, generator=generator).bfloat16()
        self.weight = torch.randn(1, 1, case.k, DEVICES * case.n, generator=generator)
        self.bias = torch.randn(1, 1, 1, DEVICES * case.n, generator=generator) * case.k**0.5 if case.bias else None

        def put(values: torch.Tensor, dtype: str, memory: ttnn.MemoryConfig | None = None) -> ttnn.Tensor:
            place = {"device": mesh, "memory_config": memory, "mesh_mapper": ttnn.ShardTensorToMesh(mesh, 3)}
            return ttnn.from_torch(values, getattr(ttnn, dtype), layout=ttnn.TILE_LAYOUT, **place)

        def memory(width: int) -> ttnn.MemoryConfig:
            if not case.in_l1:
                return ttnn.DRAM_MEMORY_CONFIG
            return ttnn.create_sharded_memory_config([case.m, width], ttnn.CoreGrid(x=8, y=1), ttnn.ShardStrategy.WIDTH)

        self._x, self._weight = put(self.x, "bfloat16", memory(case.k // DEVICES)), put(self.weight, case.weights)
        self._gather_memory = memory(case.k)
        self._product_memory = ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG if case.in_l1 else ttnn.DRAM_MEMORY_CONFIG
        cores = ttnn.num_cores_to_corerangeset(64, (8, 8))
        barrier, *counters = (ttnn.create_global_semaphore(mesh, cores, 0) for _ in range(3))
        self._gather: dict[str, Any] = {
            "dim": 3,
            "multi_device_global_semaphore": counters,
            "barrier_semaphore": barrier,
        }
        self._matmul: dict[str, Any] = {
            "bias": None if self.bias is None else put(self.bias, case.weights),
            "program_config": _program_config(case),
            "compute_kernel_config": ttnn.WormholeComputeKernelConfig(
                math_fidelity=ttnn.MathFidelity.HiFi2, math_approx_mode=True, fp32_dest_acc_en=True, packer_l1_acc=True
            ),
        }

    def fused(self) -> list[ttnn.Tensor]:
        memories = {"memory_config_ag": self._gather_memory, "memory_config_mm": self._product_memory}
        options = {**self._gather, **self._matmul, **memories}
        return ttnn.experimental.all_gather_matmul_async(
            self._x, self._weight, all_gather_core_grid_offset=(0, 4), **options
        )

    def gather(self) -> ttnn.Tensor:
        return ttnn.experimental.all_gather_async(
            self._x, num_links=1, memory_config=self._gather_memory, **self._gather
        )

    def linear(self, gathered: ttnn.Tensor) -> ttnn.Tensor:
        return ttnn.linear(gathered, self._weight, memory_config=self._product_memory, **self._matmul)


def _program_config(case: Case) -> Any:
    blocks: dict[str, Any] = {
        "compute_with_storage_grid_size": (8, 4),
        "in0_block_w": min(case.cap, case.k // 32 // DEVICES),
        "out_subblock_h": 1,
        "out_subblock_w": 1,
        "per_core_M": max(1, case.m // 32 // 4),
        "per_core_N": 1 if case.in_l1 else max(1, case.n // 32 // 8),
    }
    if case.family == "1D":
        return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(mcast_in0=True, fuse_batch=True, **blocks)
    return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(transpose_mcast=False, fuse_batch=False, **blocks)


def run_case(case: Case, mesh: ttnn.MeshDevice) -> Outcome:
    setup, results = Setup(case, mesh), list[ttnn.Tensor]()
    elapsed = seconds(lambda: results.extend(setup.fused()))
    gathered, product = results
    exact = all(torch.equal(ttnn.to_torch(part), setup.x) for part in ttnn.get_device_tensors(gathered))
    actual = ttnn.to_torch(product, mesh_composer=ttnn.ConcatMeshToTensor(mesh, 3))
    expected = setup.x.float() @ setup.weight + (0 if setup.bias is None else setup.bias)
    return Outcome(exact, pcc(actual, expected), relative_error(actual, expected), elapsed)
