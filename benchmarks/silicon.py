"""The estimates of time against times that were measured on silicon: `python benchmarks/silicon.py timings.csv`.

Each row's call is rebuilt from its columns, made through the public API in a dry run, and timed by the profile. The
table is not part of the project; docs/spec/time.md describes its columns. A row is *met* if the estimate is within 2%
of the column `spec_us`, or nearer than that to the measurement. The exit code is 1 if a row of our machines is not.
"""

import argparse
import csv
import dataclasses
import math
import statistics
import sys
import warnings
from collections import defaultdict
from contextlib import contextmanager

import torch

import meshtwin as ttnn
from meshtwin.spec import Machine
from meshtwin.spec.chips import BLACKHOLE
from meshtwin.text import columns, parse_pair, printable

NEEDED = "card", "mesh", "op", "inputs", "output", "args", "us"
OURS = "n150", "n300", "t3k", "galaxy", "p150"
# Blackholes that no --machine stands for, which still try the cost rules.
OTHER_CARDS = {"p150_130": (13, 10, 8), "p100": (11, 10, 7), "bh20": (5, 4, 8)}
DTYPES = {"bf16": ttnn.bfloat16, "bf8": ttnn.bfloat8_b, "bf4": ttnn.bfloat4_b, "f32": ttnn.float32}
DTYPES |= {"u32": ttnn.uint32, "i32": ttnn.int32, "u16": ttnn.uint16, "u8": ttnn.uint8}
ACTIVATIONS = {"act": "activations", "act_a": "input_tensor_a_activations", "act_b": "input_tensor_b_activations"}
# The table has no scalars, as they take no time.
SCALARS = {"pow": [2.5], "leaky_relu": [0.1], "clamp": [0.0, 1.0], "where": [1.0, 0.0]}


def sizes(text):
    return [int(each) for each in text.split("x")]


@contextmanager
def opened(card, shape, args):
    """The row's mesh, with the dispatch cores that leave room for its grid."""
    ring = args.get("topology") == "ring"
    fabric = ttnn.FabricConfig.FABRIC_1D_RING if ring else ttnn.FabricConfig.FABRIC_1D
    if card in OTHER_CARDS:
        x, y, banks = OTHER_CARDS[card]
        machine = Machine(card, dataclasses.replace(BLACKHOLE, dram_banks=banks), ttnn.CoreCoord(x, y), 2)
        yield ttnn.MeshDevice(ttnn.MeshShape(*shape), machine, fabric, range(math.prod(shape)))
        return
    by_column = card == "galaxy" and sizes(args.get("grid", "1x1"))[1] > 9
    dispatch = ttnn.DispatchCoreConfig(axis=ttnn.DispatchCoreAxis.COL) if by_column else None
    before = ttnn.get_fabric_config()
    with ttnn.machine(card):
        ttnn.set_fabric_config(fabric)
        try:
            mesh = ttnn.open_mesh_device(ttnn.MeshShape(*shape), dispatch_core_config=dispatch)
        finally:
            ttnn.set_fabric_config(before)
        try:
            yield mesh
        finally:
            ttnn.close_mesh_device(mesh)


class Row:
    """One call. Each method that is named after an op makes it."""

    def __init__(self, mesh, row, args):
        self.mesh, self.args, self.grid = mesh, args, mesh.compute_with_storage_grid_size()
        self.out = self.spec(row["output"])
        self.specs = [self.spec(each) for each in row["inputs"].split()]
        self.memory = {"memory_config": self.out.memory_config}

    def spec(self, text):
        shape, dtype, memory, *rows = text.split(":")
        shape, layout = [1, 1, 1, 1, *sizes(shape)], ttnn.ROW_MAJOR_LAYOUT if rows else ttnn.TILE_LAYOUT
        shape = shape[-max(4, len(shape) - 4) :]
        return ttnn.TensorSpec(shape, DTYPES[dtype], layout, memory_config=self.memory_config(memory, shape, not rows))

    def memory_config(self, text, shape, is_tiled):
        kind, _, shard = text.partition("/")
        if kind in ("dram", "l1"):
            return ttnn.DRAM_MEMORY_CONFIG if kind == "dram" else ttnn.L1_MEMORY_CONFIG
        *batch, height, width = shape
        height, width = (size + -size % 32 * is_tiled for size in (height, width))
        height, order, buffer = math.prod(batch) * height, ttnn.ShardOrientation.ROW_MAJOR, ttnn.BufferType.L1
        if kind == "dram_width":
            banks, kind, buffer = self.mesh.dram_grid_size().x, "width", ttnn.BufferType.DRAM
            shard, cores = [height, 32 * math.ceil(width / 32 / banks)], rectangle(banks, 1)
        else:
            shard = sizes(shard)
            down, across = math.ceil(height / shard[0]), math.ceil(width / shard[1])
            if kind != "block":
                grid = sizes(self.args["grid"]) if self.args.get("config") in ("wide", "tall", "reuse") else None
                grid = ttnn.CoreCoord(*grid) if grid and math.prod(grid) >= down * across else self.grid
                cores = ttnn.num_cores_to_corerangeset(down * across, grid, row_wise=True)
            elif self.flag("transpose_mcast") or across > self.grid.x or down > self.grid.y:
                cores, order = rectangle(down, across), ttnn.ShardOrientation.COL_MAJOR
            else:
                cores = rectangle(across, down)
        layout = ttnn.TensorMemoryLayout[f"{kind.upper()}_SHARDED"]
        return ttnn.MemoryConfig(layout, buffer, ttnn.ShardSpec(cores, shard, order))

    def tensor(self, spec, **changes):
        form = {"layout": spec.layout, "memory_config": spec.memory_config, "dtype": spec.dtype} | changes
        return ttnn.from_torch(
            torch.empty(form.pop("shape", list(spec.shape)), device="meta"), device=self.mesh, **form
        )

    def integers(self, values):
        return ttnn.from_torch(values, ttnn.int32, device=self.mesh)

    def flag(self, name):
        return self.args.get(name) == "1"

    @property
    def inputs(self):
        return [self.tensor(each) for each in self.specs]

    @property
    def compute(self):
        if "fidelity" not in self.args:
            return {}
        fidelity, wide, l1_acc = ttnn.MathFidelity[self.args["fidelity"]], self.flag("fp32_dest"), self.flag("l1_acc")
        config = ttnn.WormholeComputeKernelConfig(math_fidelity=fidelity, fp32_dest_acc_en=wide, packer_l1_acc=l1_acc)
        return {"compute_kernel_config": config}

    def activation(self, name="act"):
        if name not in self.args:
            return None
        return ttnn.UnaryWithParam(ttnn.UnaryOpType[self.args[name].upper().removesuffix("_APPROX")])

    def program_config(self):
        args, kind = self.args, self.args.get("config")
        if kind is None:
            return None
        fields = dict(zip(("per_core_M", "per_core_N"), sizes(args["per_core"]), strict=True))
        fields["in0_block_w"] = int(args["in0_block_w"])
        if kind == "dram_sharded":
            return ttnn.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(
                **fields, fused_activation=self.activation()
            )
        fields["compute_with_storage_grid_size"] = tuple(sizes(args["grid"]))
        fields["out_subblock_h"], fields["out_subblock_w"] = sizes(args["subblock"])
        if kind == "reuse":
            return ttnn.MatmulMultiCoreReuseProgramConfig(**fields)
        fields["out_block_h"], fields["out_block_w"] = sizes(args.get("out_block", args["per_core"]))
        fields |= {"fuse_batch": self.flag("fuse_batch"), "fused_activation": self.activation()}
        if kind == "2d":
            return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(
                **fields, transpose_mcast=self.flag("transpose_mcast")
            )
        return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(**fields, mcast_in0=kind == "wide")

    def matmul(self):
        return self.product(self.inputs, **self.memory)

    def product(self, inputs, **options):
        (a, b, *bias), config = inputs, self.program_config()
        if bias and self.args.get("config") == "dram_sharded":  # whose kernel reads no other, whatever the table says
            in_banks = self.memory_config("dram_width", list(bias[0].shape), True)
            bias = [self.tensor(self.specs[2], memory_config=in_banks)]
        options |= {"program_config": config} if config else {"activation": self.activation()}
        return ttnn.linear(a, b, bias=bias[0] if bias else None, dtype=self.out.dtype, **options, **self.compute)

    def minimal_config(self):
        if "blocks" not in self.args and "grid" not in self.args:
            return None
        names = "M_block_size", "K_block_size", "N_block_size", "subblock_h", "subblock_w"
        blocks = sizes(self.args.get("blocks", "8x8x8")) + sizes(self.args.get("subblock", "2x2"))
        grid = ttnn.CoreCoord(*sizes(self.args["grid"])) if "grid" in self.args else self.grid
        return ttnn.MinimalMatmulConfig(**dict(zip(names, blocks, strict=True)), compute_with_storage_grid_size=grid)

    def minimal_options(self, bias):
        options = {"config": self.minimal_config(), "fused_activation": self.activation(), "dtype": self.out.dtype}
        return options | {"bias_tensor": bias[0] if bias else None, **self.memory, **self.compute}

    def minimal_matmul(self, inputs=None):
        a, b, *bias = inputs or self.inputs
        return ttnn.experimental.minimal_matmul(a, b, **self.minimal_options(bias))

    def semaphores(self, count):
        return [ttnn.create_global_semaphore(self.mesh, rectangle(1, 1), 0) for _ in range(count)]

    def route(self, counters):
        topology = ttnn.Topology.Ring if self.args["topology"] == "ring" else ttnn.Topology.Linear
        route = {"topology": topology, "num_links": int(self.args["links"]), "barrier_semaphore": self.semaphores(1)[0]}
        return route | {"multi_device_global_semaphore": self.semaphores(counters)} | {"cluster_axis": 1}

    def all_gather(self, x=None):
        memory = {} if x else self.memory
        return ttnn.experimental.all_gather_async(
            x or self.inputs[0], dim=int(self.args["dim"]), **self.route(2), **memory
        )

    def reduce_scatter(self, x=None):
        scatter = ttnn.experimental.reduce_scatter_minimal_async
        return scatter(x or self.inputs[0], dim=int(self.args["dim"]), **self.route(3), **self.memory)

    def all_reduce(self):
        route = {name: value for name, value in self.route(0).items() if "semaphore" not in name}
        return ttnn.all_reduce(self.inputs[0], **route, **self.memory)

    def all_gather_matmul(self):
        (x, w, *bias), route, config = self.inputs, self.route(2), self.program_config()
        del route["cluster_axis"]
        gathered, shard = x.memory_config(), x.shape[-1]
        if gathered.is_sharded():
            *batch, height, width = x.padded_shape
            whole = [*batch, height, width * int(self.args["devices"])]
            gathered = self.memory_config(f"width/{math.prod(batch) * height}x{shard}", whole, True)
        options = {"memory_config_ag": gathered, "memory_config_mm": self.out.memory_config, "dtype": self.out.dtype}
        options |= {"all_gather_core_grid_offset": (0, sizes(self.args["grid"])[1]), "bias": bias[0] if bias else None}
        fused = ttnn.experimental.all_gather_matmul_async
        return fused(x, w, None, 3, **route, **options, program_config=config, **self.compute)[1]

    def all_gather_minimal_matmul(self):
        x, w, *bias = self.inputs
        links, (columns, rows) = int(self.args["links"]), sizes(self.args["grid"])
        transposes = columns % links == 0 or rows % links != 0  # one side of the grid sends, in a group for each link
        senders = {
            "force_transpose": transposes,
            "num_workers_per_link": math.ceil((columns if transposes else rows) / links),
        }
        fused = ttnn.experimental.all_gather_minimal_matmul_async
        return fused(x, w, **self.route(2), **senders, **self.minimal_options(bias))

    def in_turn(self, second):
        x, *rest = self.inputs
        gathered = self.all_gather(x)
        if second == "minimal_matmul":
            return self.minimal_matmul([gathered, *rest])
        return self.product([gathered, *rest], **self.memory)

    def binary(self, op):
        a, b = (*self.inputs, 2.0)[:2]
        options = {keyword: [self.activation(name)] for name, keyword in ACTIVATIONS.items() if name in self.args}
        if op in ("add", "subtract", "multiply") and (op == "multiply" or self.out.dtype == ttnn.bfloat16):
            options["fast_and_approximate_mode"] = not self.flag("sfpu")
        return getattr(ttnn, op)(a, b, dtype=self.out.dtype, **options, **self.memory)

    def dim(self):
        """Where the row names none, it is the last in which the result differs."""
        if "dim" in self.args:
            return int(self.args["dim"])
        return next((at for at in range(-1, -5, -1) if self.specs[0].shape[at] != self.out.shape[at]), -1)

    def reduction(self, op):
        return getattr(ttnn, op)(self.inputs[0], self.dim(), keepdim=True, **self.memory, **self.compute)

    def softmax(self):
        return ttnn.softmax(self.inputs[0], int(self.args.get("dim", -1)), **self.memory, **self.compute)

    def norm(self, op):
        x, *others = self.inputs
        if op == "rms_norm_pre_all_gather":
            return ttnn.rms_norm_pre_all_gather(x, dtype=self.out.dtype, **self.compute)
        stats = [others.pop(0)] if op == "rms_norm_post_all_gather" else []
        adds = len(others) == 3 or (others and others[0].shape == x.shape and math.prod(x.shape) > x.shape[-1])
        named = {"residual_input_tensor": others.pop(0)} if adds else {}
        named |= dict(zip(("weight", "bias"), others, strict=False))
        return getattr(ttnn, op)(x, *stats, **named, **self.memory, **self.compute)

    def attention_config(self, q_chunk, k_chunk):
        grid = tuple(sizes(self.args["grid"])) if "grid" in self.args else self.grid
        chunks = {f"{x}_chunk_size": int(self.args.get(f"{x}_chunk", n)) for x, n in (("q", q_chunk), ("k", k_chunk))}
        return {"program_config": ttnn.SDPAProgramConfig(compute_with_storage_grid_size=grid, **chunks), **self.compute}

    def sdpa(self):
        q, k, v, *mask = self.inputs
        options = {"is_causal": self.flag("causal"), "attn_mask": mask[0] if mask else None, **self.memory}
        return ttnn.transformer.scaled_dot_product_attention(q, k, v, **options, **self.attention_config(32, 32))

    def page_table(self, cache, users):
        return self.integers(torch.arange(cache.shape[0] // users * users).reshape(users, -1))

    def sdpa_decode(self):
        q, k, v = self.inputs[:3]
        options = {"cur_pos_tensor": self.integers(torch.full([q.shape[1]], int(self.args["position"])))}
        options |= self.attention_config(0, 0) | self.memory
        if not self.flag("paged"):
            return ttnn.transformer.scaled_dot_product_attention_decode(q, k, v, **options)
        table = self.page_table(k, q.shape[1])
        return ttnn.transformer.paged_scaled_dot_product_attention_decode(q, k, v, table, **options)

    def heads(self):
        return {"num_heads": int(self.args["heads"]), "num_kv_heads": int(self.args["kv_heads"])}

    def nlp_create_qkv_heads(self):
        split = ttnn.experimental.nlp_create_qkv_heads
        return split(self.inputs[0], **self.heads(), transpose_k_heads=False, **self.memory)[0]

    def nlp_create_qkv_heads_decode(self):
        return ttnn.experimental.nlp_create_qkv_heads_decode(self.inputs[0], **self.heads(), **self.memory)[0]

    def nlp_concat_heads(self):
        return ttnn.experimental.nlp_concat_heads(self.inputs[0], **self.memory)

    def nlp_concat_heads_decode(self):
        x = self.inputs[0]
        return ttnn.experimental.nlp_concat_heads_decode(x, num_heads=self.out.shape[-1] // x.shape[-1])

    def rotary_embedding_llama(self):
        x, *tables = self.inputs
        if not x.is_sharded():
            like = tables or [self.tensor(self.specs[0], shape=[1, 1, *list(x.shape)[2:]])] * 2
            turn = self.tensor(self.specs[0], shape=[1, 1, 32, 32])
            return ttnn.experimental.rotary_embedding_llama(x, *like[:2], turn, **self.memory)
        users, table = x.shape[1], self.tensor(self.specs[0], shape=[1, x.shape[1], 1, x.shape[3]])
        shape = [1, 1, 32 * users, 32]
        turn = self.tensor(self.specs[0], shape=shape, memory_config=self.memory_config("height/32x32", shape, True))
        return ttnn.experimental.rotary_embedding_llama(x, table, table, turn, is_decode_mode=True)

    def rotary_embedding(self):
        return ttnn.experimental.rotary_embedding(*self.inputs, **self.memory)

    def paged_update_cache(self):
        cache, x = self.inputs[:2]
        users = x.shape[1]
        table = self.page_table(cache, users) if cache.shape[0] != users else None
        where = {"update_idxs_tensor": self.integers(torch.zeros(users, dtype=torch.int32)), "page_table": table}
        return ttnn.experimental.paged_update_cache(cache, x, **where)

    def fill_cache(self):
        return ttnn.fill_cache(*self.inputs[:2], 0)

    def paged_fill_cache(self):
        cache, x = self.inputs[:2]
        return ttnn.experimental.paged_fill_cache(cache, x, self.page_table(cache, 1), batch_idx=0)

    def update_cache(self):
        return ttnn.update_cache(*self.inputs[:2], 0)

    def embedding(self):
        tokens, table = self.specs
        tokens = self.tensor(tokens, shape=list(tokens.shape)[-2:])
        return ttnn.embedding(tokens, self.tensor(table), layout=self.out.layout, **self.memory)

    def typecast(self):
        return ttnn.typecast(self.inputs[0], self.out.dtype, **self.memory)

    def to_memory_config(self):
        into = self.tensor(self.out, shape=list(self.specs[0].shape))  # the table may count a shard's padding
        return ttnn.to_memory_config(self.inputs[0], self.out.memory_config, self.out.dtype, into)

    copy = move = to_memory_config

    def tilize(self):
        return ttnn.to_layout(self.inputs[0], self.out.layout, self.out.dtype, **self.memory)

    untilize = tilize

    def reshape(self):
        return ttnn.reshape(self.inputs[0], list(self.out.shape), **self.memory)

    def slice(self):
        ends = list(self.out.shape)
        ends[-1] -= self.out.shape == self.specs[0].shape  # what was cut off lay within the last tiles
        return ttnn.slice(self.inputs[0], [0] * len(ends), ends, **self.memory)

    def concat(self):
        return ttnn.concat(self.inputs, self.dim(), **self.memory)

    def pad(self):
        padding = [(0, after - before) for before, after in zip(self.specs[0].shape, self.out.shape, strict=True)]
        return ttnn.pad(self.inputs[0], padding, 0.0, **self.memory)

    def repeat(self):
        times = [after // before for before, after in zip(self.specs[0].shape, self.out.shape, strict=True)]
        return ttnn.repeat(self.inputs[0], times, **self.memory)

    def dims(self):
        return [int(each) for each in self.args["dims"].split(",")]

    def transpose(self):
        return ttnn.transpose(self.inputs[0], *self.dims(), **self.memory)

    def permute(self):
        return ttnn.permute(self.inputs[0], self.dims(), **self.memory)

    def call(self, op):
        if op.startswith("all_gather+"):
            return self.in_turn(op.partition("+")[2])
        if op == "matmul+reduce_scatter":
            return self.reduce_scatter(self.product(self.inputs))
        if op in SCALARS:
            return getattr(ttnn, op)(*self.inputs, *SCALARS[op][len(self.specs) - 1 :], **self.memory)
        if "_norm" in op:
            return self.norm(op)
        if op in ("sum", "mean", "max", "min"):
            return self.reduction(op)
        if op in vars(Row):
            return getattr(self, op)()
        if op not in ttnn.__all__ or not hasattr(function := getattr(ttnn, op), "rule"):
            raise NotImplementedError(f"there is no op {op!r} to rebuild")
        if len(self.specs) > 1 or "input_tensor_b" in function.rule.forms[0].signature.parameters:
            return self.binary(op)
        return function(self.inputs[0], **self.memory)


def rectangle(x, y):
    return ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(x - 1, y - 1))])


def estimate_us(row):
    args = dict(each.split("=", 1) for each in row["args"].split())
    with ttnn.dry_run(), opened(row["card"], parse_pair(row["mesh"]), args) as mesh, ttnn.profile() as profile:
        Row(mesh, row, args).call(row["op"])
    ops = [each for each in profile.ops if each.bound]
    if unknown := [each.op for each in ops if each.device_seconds is None]:
        raise NotImplementedError(f"{unknown[0]} has no cost rule")
    return 1e6 * sum(each.device_seconds for each in ops)


def is_met(row, ours):
    measured, spec = float(row["us"]), float(row.get("spec_us") or ours)
    return abs(ours - spec) <= 0.02 * spec or abs(ours - measured) <= abs(spec - measured)


def summary(name, results):
    """The rows, those that were rebuilt and met, and the median and 90th percentile of our error and the page's."""
    rebuilt = [(row, ours) for row, ours in results if isinstance(ours, float)]
    figures = [name, len(results), len(rebuilt), sum(is_met(*each) for each in rebuilt)]
    for estimates in ([ours for _, ours in rebuilt], [float(row.get("spec_us") or "nan") for row, _ in rebuilt]):
        errors = sorted(abs(x / float(row["us"]) - 1) for x, (row, _) in zip(estimates, rebuilt, strict=True))
        figures.append(f"{statistics.median(errors):.0%}, {errors[int(0.9 * len(errors))]:.0%}" if errors else "")
    return [printable(str(each)) for each in figures]


def read(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = list(table := csv.DictReader(file))
        if missing := [each for each in NEEDED if each not in (table.fieldnames or ())]:
            raise ValueError(f"it lacks the columns {', '.join(missing)}; give a table with commas between its columns")
    for number, row in enumerate(rows, 2):
        if None in row.values() or not (float(row["us"]) > 0 and float(row.get("spec_us") or 0) >= 0):  # a view's is 0
            raise ValueError(f"line {number} is cut short, or has a measurement that is not above 0")
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", help="a table of measured calls")
    parser.add_argument("--rows", action="store_true", help="print every row, and not only those that are not met")
    options = parser.parse_args()
    try:
        rows = read(options.timings)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"cannot read {options.timings!r}: {error}")
    warnings.simplefilter("ignore")  # of bits and races, which take no time
    by_op, others, is_whole = defaultdict(list), [], True
    for number, row in enumerate(rows, 2):
        try:
            ours = estimate_us(row)
        except Exception as error:  # whatever is wrong with one row, the others still count
            ours = f"not rebuilt: {type(error).__name__}: {error}"
        (by_op[row["op"]] if row["card"] in OURS else others).append((row, ours))
        met = isinstance(ours, float) and is_met(row, ours)
        is_whole &= met or row["card"] not in OURS
        if options.rows or not met:
            found = f"ours {ours:.5g} µs" if isinstance(ours, float) else ours
            call = f"{row['card']} {row['op']} {row['inputs']} -> {row['output']} {row['args']}"
            print(printable(f"line {number}: {call}: measured {row['us']}, spec {row.get('spec_us')}, {found}"))
    table = [["op", "rows", "rebuilt", "met", "our error", "spec_us's error"]]
    table += [summary(op, results) for op, results in sorted(by_op.items())]
    table += [
        summary("all on our machines", [x for each in by_op.values() for x in each]),
        summary("other cards", others),
    ]
    print("\n".join(["", *columns(table, "<>>>>>"), "Errors are the median and the 90th percentile, against silicon."]))
    return int(not is_whole)


if __name__ == "__main__":
    sys.exit(main())
