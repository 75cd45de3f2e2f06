"""Seeded random calls of the public API, many with a bad argument. Each must end in a result or a clear error.

    python tests/fuzz.py [--calls N] [--seed S] [--core PATH]

An error is clear if meshtwin itself raised it, with a type that the docs name. --core loads another build of the C++
core, such as one with sanitizers.
"""

import argparse
import collections
import importlib.util
import inspect
import linecache
import math
import random
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch

import meshtwin as ttnn

CLEAR = (ttnn.Refusal, TypeError, ValueError, IndexError, NotImplementedError, OSError)
FLOATS = [ttnn.bfloat16, ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b, ttnn.float32]
TORCH_TYPES = [torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int8, torch.bool, torch.uint8]
SIZES = [1, 1, 2, 3, 31, 32, 32, 32, 33, 64, 64, 96, 128]
JUNK = [
    None,
    -1,
    0,
    1,
    5,
    2**31,
    2**70,
    -(2**70),
    0.5,
    math.nan,
    math.inf,
    True,
    "",
    "x",
    b"x",
    [],
    [None],
    [-1],
    [[1]],
]
JUNK += [(2**40, 2**40), {}, object(), ..., slice(None), np.int64(2), np.zeros(2), torch.zeros(2), ttnn.Layout.INVALID]
JUNK += [
    ttnn.DataType.INVALID,
    ttnn.DataType.FP8_E4M3,
    torch.zeros(2, dtype=torch.complex64),
    torch.zeros(2, device="meta"),
]
pick = random.choice


def sometimes(make, share=0.3):
    return make() if random.random() < share else None


class Fuzzer:
    """Makes plausible arguments. A method whose name is that of a parameter makes values for it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.closed = ttnn.open_device(device_id=0)
        self.dead = [ttnn.zeros([32, 32], device=self.closed)]
        ttnn.close_device(self.closed)
        self.mesh = None
        self.reopen()

    def reopen(self):
        if self.mesh is not None:
            ttnn.close_mesh_device(self.mesh)
            self.dead = [self.dead[0], *self.pool[:2]]
        ttnn.set_fabric_config(ttnn.FabricConfig[pick(["FABRIC_1D", *["FABRIC_1D_RING"] * 6, "DISABLED"])])
        self.mesh = ttnn.open_mesh_device(
            ttnn.MeshShape(*pick([(1, 1), (1, 2), (1, 3), (1, 4), (1, 4), (2, 2), (4, 2)]))
        )
        cores = ttnn.num_cores_to_corerangeset(4, (8, 8))
        self.semaphores = [ttnn.create_global_semaphore(self.mesh, cores, 0) for _ in range(4)]
        self.pool, self.last = [], self.fresh()

    def shape(self):
        leading = [pick([1, 1, 1, 2, 4]) for _ in range(pick([0, 0, 1, 2, 2, 2]))]
        shape = [*leading, pick(SIZES), pick(SIZES)][pick([0] * 18 + [-1, 9]) :]
        if shape and random.random() < 0.04:
            shape[random.randrange(len(shape))] = 0
        return shape

    def values(self, shape=None):
        shape = self.shape() if shape is None else list(shape)
        values = (
            torch.randn(shape[::-1]).permute(list(range(len(shape)))[::-1])
            if random.random() < 0.3
            else torch.randn(shape)
        )
        if random.random() < 0.15:
            values = torch.where(values > 1, pick([math.nan, math.inf, 1e-40, 3e38]), values)
        return values.to(pick(TORCH_TYPES)) if random.random() < 0.15 else values

    def fresh(self, shape=None, like=None):
        dtype = like.dtype if like else ttnn.int32 if random.random() < 0.03 else pick(FLOATS)
        layout = like.layout if like else None if random.random() < 0.08 else ttnn.TILE_LAYOUT
        shape = self.shape() if shape is None else list(shape)
        if shape and shape[0] and random.random() < 0.4:
            source, mapper = (
                self.values([shape[0] * self.mesh.get_num_devices(), *shape[1:]]),
                ttnn.ShardTensorToMesh(self.mesh, 0),
            )
        else:
            source, mapper = self.values(shape), None
        return ttnn.from_torch(source, dtype, layout=layout, device=self.mesh, mesh_mapper=mapper)

    def operand(self):
        self.last = pick(self.pool) if self.pool and random.random() < 0.5 else self.fresh()
        return self.last

    def dtype(self):
        return ttnn.uint32 if random.random() < 0.04 else pick(FLOATS)

    def layout(self):
        return pick([ttnn.TILE_LAYOUT, ttnn.TILE_LAYOUT, ttnn.ROW_MAJOR_LAYOUT])

    def memory_config(self):
        if random.random() < 0.6:
            return pick([ttnn.DRAM_MEMORY_CONFIG, ttnn.L1_MEMORY_CONFIG])
        kind, (*leading, width) = pick(["WIDTH", "HEIGHT", "BLOCK"]), (1, 1, *self.last.padded_shape)
        shard = (
            max(1, math.prod(leading)) if kind == "WIDTH" else 32,
            max(1, width) if kind == "HEIGHT" else pick([32, 64]),
        )
        cores = ttnn.CoreRangeSet([ttnn.CoreRange((0, 0), (pick([0, 3, 7, 7, 8]), pick([0, 3, 7])))])
        spec = sometimes(lambda: ttnn.ShardSpec(cores, shard, pick([*ttnn.ShardOrientation])), 0.8)
        return ttnn.MemoryConfig(
            ttnn.TensorMemoryLayout[f"{kind}_SHARDED"], pick([ttnn.BufferType.L1] * 9 + [*ttnn.BufferType]), spec
        )

    def program_config(self):
        def small():
            return pick([1] * 12 + [2, 4, 0, 3, 2**20])

        fields = {name: small() for name in ("in0_block_w", "out_subblock_h", "out_subblock_w")}
        fields |= {
            "per_core_M": pick([1, 2, 4, 4]),
            "per_core_N": pick([1, 2, 4]),
            "compute_with_storage_grid_size": (8, pick([1, 4, 4, 9])),
        }
        if random.random() < 0.1:
            return ttnn.MatmulMultiCoreReuseProgramConfig(**fields)
        fields |= {
            "fuse_batch": random.random() < 0.5,
            "fused_activation": sometimes(self.function),
            "out_block_w": sometimes(small),
        }
        if random.random() < 0.5:
            return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(transpose_mcast=random.random() < 0.2, **fields)
        return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(mcast_in0=random.random() < 0.5, **fields)

    def compute_kernel_config(self):
        flags = {name: random.random() < 0.5 for name in ("fp32_dest_acc_en", "packer_l1_acc")}
        return ttnn.WormholeComputeKernelConfig(math_fidelity=pick([*ttnn.MathFidelity]), **flags)

    def function(self):
        return pick([*ttnn.UnaryOpType][:4])

    def activation(self):
        return pick(["relu", "silu", "gelu", "gelu_approx", "tanh"])

    def activations(self):
        return [self.function()]

    def core_grid(self):
        return ttnn.CoreGrid(x=pick([1, 4, 8, 9]), y=pick([1, 2, 8]))

    def mesh_mapper(self):
        if random.random() < 0.5:
            return ttnn.ShardTensorToMesh(self.mesh, self.dim())
        return ttnn.ShardTensor2dMesh(self.mesh, self.mesh.shape, [sometimes(self.dim, 0.5) for _ in range(2)])

    def mesh_composer(self):
        return pick(
            [
                ttnn.ConcatMeshToTensor(self.mesh, self.dim()),
                ttnn.ConcatMesh2dToTensor(self.mesh, self.mesh.shape, (0, -1)),
            ]
        )

    def dim(self):
        return pick([-1, -1, -1, -2, -2, 0, 1, 3])

    def pad_value(self):
        return pick([0, 0, 1.5, -7, math.nan, 1e39])

    def output_tensor(self):
        return pick([self.last, self.fresh(self.last.shape, self.last)])

    def cluster_axis(self):
        return pick([1, 1, 1, 0])

    def topology(self):
        return pick([ttnn.Topology.Ring, *ttnn.Topology])

    def device(self):
        return self.mesh

    def barrier_semaphore(self):
        return self.semaphores[3]

    def cache_file_name(self):
        return self.folder / "cache"

    optional_output_tensor = persistent_output_buffer = optional_tensor = output_tensor
    input_tensor_a_activations = input_tensor_b_activations = activations
    memory_config_ag = memory_config_mm = intermediate_memory_config = memory_config
    output_dtype = dtype

    def product(self):
        a = self.operand()
        k, n = (1, *a.shape)[-1], pick(SIZES)
        if random.random() < 0.1:
            return [a, self.fresh([n, k])], {"transpose_b": True}
        if random.random() < 0.1:
            return [a, self.fresh([(1, 1, *a.shape)[-2], n])], {"transpose_a": True}
        b = self.fresh(pick([[k, n], [k, n], [*a.shape[:-2], k, n], [2, k, n], [k]]))
        self.last = self.fresh([*a.shape[:-1], n])
        return [a, b], {}

    def linear(self):
        operands, named = self.product()
        return operands, named | {"bias": self.fresh(pick([self.last.shape[-1:], self.last.shape, [1], [2, 1, 1]]))}

    def binary(self):
        a = self.operand()
        b = self.fresh([pick([size, size, 1]) for size in a.shape]) if random.random() < 0.9 else self.pad_value()
        return pick([[a, b], [b, a]]), {"fast_and_approximate_mode": random.random() < 0.5}

    def reshape(self):
        sizes = list(self.operand().shape)
        return [self.last, pick([[-1], [1, -1, *sizes[-1:]], sizes[::-1], [*sizes, 1], [2, -1]])], {}

    def slice(self):
        ends = [random.randint(0, size) if random.random() < 0.5 else size for size in self.operand().shape]
        return [self.last, [pick([0, 0, end // 2]) for end in ends], ends, [pick([1, 1, 2]) for _ in ends]], {}

    def fused(self):
        count, width = self.mesh.get_num_devices(), pick([32, 32, 64, 16])
        x, weight = self.fresh([1, 1, pick(SIZES), width]), self.fresh([1, 1, count * width, pick(SIZES)])
        self.last = self.fresh([1, 1, x.shape[2], count * width], x)
        named = {"dim": 3, "all_gather_core_grid_offset": (0, 4), "program_config": self.program_config()}
        return [x, weight], named | {"multi_device_global_semaphore": self.semaphores[:2]}

    def collective(self, count):
        named = {"dim": self.dim(), "cluster_axis": self.cluster_axis()}
        return [self.operand()], named | ({"multi_device_global_semaphore": self.semaphores[:count]} if count else {})

    def recipes(self):
        def plain(*makers):
            return lambda: ([make() for make in makers], {})

        def again():
            return self.fresh(self.last.shape, self.last)

        def order():
            return random.sample(range(len(self.last.shape)), len(self.last.shape))

        def margins():
            return [(pick([0, 0, 2]), pick([0, 0, 3, 32])) for _ in self.last.shape[-2:]]

        def file():
            return self.folder / pick("ab")

        def index():
            return tuple(
                pick([0, -1, 40, ..., slice(1, None), slice(None, None, 2), slice(3, 1)]) for _ in range(pick([1, 2]))
            )

        x, experimental = self.operand, ttnn.experimental
        return {
            **dict.fromkeys([ttnn.from_torch, ttnn.as_tensor], plain(self.values)),
            **dict.fromkeys([ttnn.to_torch, ttnn.from_device, ttnn.clone, ttnn.silu, ttnn.relu, ttnn.gelu], plain(x)),
            **dict.fromkeys(
                [ttnn.sharded_to_interleaved, ttnn.get_device_tensors, ttnn.all_reduce, ttnn.deallocate], plain(x)
            ),
            **dict.fromkeys([ttnn.to_memory_config, ttnn.interleaved_to_sharded], plain(x, self.memory_config)),
            **dict.fromkeys([ttnn.zeros, ttnn.ones], plain(self.shape)),
            **dict.fromkeys(
                [ttnn.empty, ttnn.allocate_tensor_on_device], plain(self.shape, self.dtype, self.layout, self.device)
            ),
            **dict.fromkeys([ttnn.add, ttnn.mul], self.binary),
            **dict.fromkeys([ttnn.matmul, ttnn.matmul_output_spec], self.product),
            **dict.fromkeys([ttnn.all_gather, ttnn.reduce_scatter], lambda: self.collective(0)),
            ttnn.linear: self.linear,
            ttnn.full: plain(self.shape, self.pad_value),
            ttnn.to_device: plain(lambda: pick(self.pool or [self.last]), self.device),
            ttnn.copy_host_to_device_tensor: plain(lambda: ttnn.from_device(again()), lambda: self.last),
            ttnn.typecast: plain(x, self.dtype),
            ttnn.to_layout: plain(x, self.layout),
            ttnn.reshape: self.reshape,
            ttnn.slice: self.slice,
            ttnn.Tensor.__getitem__: plain(x, index),
            ttnn.concat: plain(lambda: [x(), again()], self.dim),
            ttnn.pad: plain(x, margins, self.pad_value),
            ttnn.permute: plain(x, order),
            ttnn.transpose: plain(x, self.dim, self.dim),
            ttnn.dump_tensor: plain(file, x),
            ttnn.load_tensor: plain(file),
            ttnn.synchronize_device: plain(self.device),
            ttnn.open_mesh_device: plain(lambda: ttnn.MeshShape(2, 2)),
            ttnn.create_global_semaphore: plain(self.device, lambda: self.semaphores[0].cores, lambda: 0),
            ttnn.create_sharded_memory_config: plain(self.shape, self.core_grid, lambda: pick([*ttnn.ShardStrategy])),
            ttnn.ShardTensor2dMesh: plain(self.device, lambda: self.mesh.shape, lambda: (self.dim(), None)),
            ttnn.TensorSpec: plain(self.shape, self.dtype, self.layout),
            experimental.all_gather_async: lambda: self.collective(2),
            experimental.reduce_scatter_minimal_async: lambda: self.collective(3),
            experimental.all_gather_matmul_async: self.fused,
        }

    def arguments(self, function, recipe):
        given, named = recipe()
        parameters = [*inspect.signature(function).parameters.values()][len(given) :]
        others = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        for name in others:
            if (
                name not in named
                and hasattr(self, name)
                and random.random() < (0.7 if name in ("device", "mesh_composer") else 0.2)
            ):
                named[name] = getattr(self, name)()
        if random.random() < 0.3:
            junk, place = (
                pick([*JUNK, *self.dead, self.closed, self.last, self.dtype()]),
                pick([*range(len(given)), *others]),
            )
            if isinstance(junk, str) and junk and function in (ttnn.dump_tensor, ttnn.as_tensor):
                junk = str(self.folder / junk)
            (given if isinstance(place, int) else named)[place] = junk
        return given, named

    def keep(self, result):
        for each in result if isinstance(result, list) else [result]:
            if isinstance(each, ttnn.Tensor) and max(each.volume(), *each.shape, 0) <= 2**16:
                self.pool = [*self.pool[-15:], each]


def core_call(core):
    """A call of the C++ core itself, with arrays and indices that mostly agree."""

    def count(usual):
        return usual if random.random() < 0.97 else pick([0, -1, 1, 7, 2**31 - 1, 2**40])

    def packed(slots, panels, rows):
        shape = [max(0, min(count(size), 9 + size)) for size in (slots, panels, rows, pick([128, 64, 34, 18]))]
        array = np.random.randint(0, 256, shape, np.uint8)
        return pick([array] * 30 + [array[::-1], array[:, :, ::-1], array[..., ::-1], array.astype(np.int32)])

    def indices(*shape):
        values = [min(count(pick([0, 1])), 2**31 - 1) for _ in range(math.prod(shape))]
        return np.array(values, np.int32).reshape(shape)

    rows, panels, threads = pick([1, 5, 40]), pick([1, 2]), pick([1, 2, 3, 0, -5])
    out, x, function = (
        packed(2, panels, rows),
        packed(2, panels, rows),
        pick([None, True, np.zeros(65536, np.uint32), np.zeros(9, np.uint32)]),
    )
    dense = np.zeros((2, 1, 1, rows, 32 * panels - pick([0, 3, 32])), pick([np.int32, np.int16, np.float64]))
    instalments = pick([(None, None, None), (indices(2, 2), indices(2, 2) * 2, packed(2, panels, rows))])
    plan = (
        count(64),
        count(1),
        count(2),
        random.random() < 0.5,
        True,
        count(1),
        count(1),
        function,
        random.random() < 0.3,
    )
    return pick(
        [
            (core.encode, [out, dense, indices(2), count(3), 0, threads]),
            (core.decode, [dense.reshape(2, rows, dense.shape[-1]), x, indices(2), threads]),
            (core.convert, [out, x, indices(2, 1), count(4), function, threads]),
            (core.binary, [out, x, x, indices(2, 2), count(3), function, None, None, threads]),
            (core.reduce, [out, x, indices(2, pick([1, 2]), 2, pick([0, 3])), indices(2), True, count(rows), threads]),
            (
                core.matmul,
                [out, packed(2, 2, rows), packed(2, panels, 64), x, indices(2, 4), *plan, *instalments, threads],
            ),
        ]
    )


def is_clear(error, function):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if "Core." in repr(getattr(function, "__qualname__", "")):
        return isinstance(error, (TypeError, ValueError))
    ours = "meshtwin" in Path(frame.filename).parts[-5:-1] and linecache.getline(
        frame.filename, frame.lineno
    ).lstrip().startswith("raise")
    python_says_which_argument = isinstance(error, TypeError) and " argument" in str(error) and "() " in str(error)
    return isinstance(error, CLEAR) and (
        ours or python_says_which_argument or (isinstance(error, OSError) and error.filename)
    )


def fuzz(calls, seed, folder):
    """Counts of results and of clear errors, and a report of each other ending."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    native = importlib.import_module("meshtwin._native")
    cores = [native.Core(name) for name in native.instruction_sets()]
    fuzzer, counts, faults = Fuzzer(folder), collections.Counter(), {}
    recipes = list(fuzzer.recipes().items())
    recipes += [(ttnn.matmul, fuzzer.product), (ttnn.linear, fuzzer.linear), recipes[-1]] * 2
    for number in range(calls):
        if number % 150 == 149:
            fuzzer.reopen()
        if number % 10 == 9:
            (function, given), named = core_call(pick(cores)), {}
        else:
            function, recipe = pick(recipes)
            given, named = fuzzer.arguments(function, recipe)
        try:
            with ttnn.numerics(pick(["exact", "exact", "fast"])):
                fuzzer.keep(function(*given, **named))
            counts["results"] += 1
        except Exception as error:
            if is_clear(error, function):
                counts["clear errors"] += 1
                continue
            ours = [each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__][-3:]
            where = "".join(traceback.format_list(ours[-1:]))
            faults.setdefault(
                where, f"call {number}: {function.__name__}{repr((given, named))[:600]}\n{where}{error!r}"
            )
    ttnn.close_mesh_device(fuzzer.mesh)
    ttnn.set_fabric_config(ttnn.FabricConfig.DISABLED)
    return counts, list(faults.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--core", type=Path)
    options = parser.parse_args()
    if options.core:
        spec = importlib.util.spec_from_file_location("meshtwin._native", options.core)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        counts, faults = fuzz(options.calls, options.seed, folder)
    print(*faults, f"{options.calls} calls: {dict(counts)}, {len(faults)} kinds of fault", sep="\n\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
