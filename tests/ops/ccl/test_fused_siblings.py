"""The other matmuls that are fused with a collective, against their parts run one by one."""

import pytest
import torch

import meshtwin as ttnn
from examples import ON_LLAMAS_GRID
from helpers import L1, PROGRAMS, compute, config_2d, meshtwin, output_of, parts, put, read, semaphores, synchronised
from ideals import Trial, all_values, same
from meshtwin.ops._define.declaration import DECLARED

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
ops, RING, LINE = ttnn.experimental, ttnn.Topology.Ring, ttnn.Topology.Linear
NARROW = {"compute_kernel_config": compute()}  # in which the order of blocks shows


def blocks(k, grid=(2, 2), m=1, n=1):
    return ttnn.MinimalMatmulConfig(
        M_block_size=m, K_block_size=k, N_block_size=n, compute_with_storage_grid_size=ttnn.CoreCoord(*grid)
    )


def each_its_own(mesh, *shape):
    values = torch.randn(mesh.get_num_devices(), 1, *shape).bfloat16().float()
    return values[:, None], put(mesh, values, dim=0)


def in_order(chip, x, w, steps, config, **options):
    """minimal_matmul with K's tiles in these blocks, each filled up with zeros."""
    size, count = config.K_block_size, x.shape[-1] // 32
    tiles = [tile for step in steps for tile in (*step, *[count] * (size - len(step)))]
    k = torch.arange(32 * count + 32).view(-1, 32)[tiles].flatten()
    x, w = torch.nn.functional.pad(x, (0, 32))[..., k], torch.nn.functional.pad(w, (0, 0, 0, 32))[..., k, :]
    return read(ops.minimal_matmul(put(chip, x), put(chip, w), config=config, **NARROW, **options))


@pytest.mark.parametrize(("topology", "width", "block"), [(RING, 6, 3), (RING, 2, 1), (LINE, 3, 2)])
def test_a_gathered_minimal_matmul_has_blocks_of_two_devices_tiles(open_mesh, chip, topology, width, block):
    mesh = open_mesh(4, 4, "FABRIC_1D_RING")
    (xs, x), (ws, w) = each_its_own(mesh, 8, 32 * width), each_its_own(mesh, 128 * width, 128)
    options = {"config": blocks(block, (4, 2)), "topology": topology, "cluster_axis": 0, "num_workers_per_link": 4}
    (out,) = ops.all_gather_minimal_matmul_async(x, w, **options, **NARROW, **synchronised(mesh, 2))
    for device in (0, 6, 15):
        (r, column), steps = divmod(device, 4), []
        for i in range(4):
            for j, start in enumerate(range(0, width, block)):
                first = block if topology is LINE else (block + j % 2) // 2
                tiles = range(start, min(start + block, width))
                steps.append([(r + (i if at - start < first else -i)) % 4 * width + at for at in tiles])
        # N is shared out along y, so that odd columns turn round. On a line none does.
        alike = blocks(block, (2 if topology is RING else 4, 2))
        assert torch.equal(
            parts(out)[device], in_order(chip, torch.cat([*xs[column::4]], -1), ws[device], steps, alike)
        )


def strided_gather(mesh, x, w, count=6, offset=(0, 4), **options):
    whole = put(mesh, torch.zeros(1, 1, x.shape[2], w.shape[2]))
    options = {"config": blocks(1), **NARROW} | options
    return ops.strided_all_gather_minimal_matmul_async(x, w, whole, 3, semaphores(mesh, count), offset, **options)


@pytest.mark.parametrize(
    ("topology", "width", "block", "order"),
    [
        (RING, 2, 1, [2, 3, 4, 0, 5, 1, 7, 6]),  # its own, and then forward and backward in turn
        (RING, 3, 2, [2, 0, 1, 3, 4, 5]),  # blocks 1 and 4 wait for their second slice
        (LINE, 2, 1, [2, 3, 0, 1, 4, 5, 6, 7]),
    ],
)
def test_the_strided_gathers_order_on_device_1(open_mesh, chip, topology, width, block, order):
    mesh = open_mesh(1, 4, "FABRIC_1D_RING")
    (xs, x), (ws, w) = each_its_own(mesh, 8, 32 * width), each_its_own(mesh, 128 * width, 128)
    gathered, *halves = strided_gather(
        mesh, x, w, config=blocks(block), topology=topology, chunks=2, fused_activation=ttnn.UnaryOpType.RELU
    )
    whole, steps = torch.cat([*xs], -1), [range(each * block, (each + 1) * block) for each in order]
    assert all(torch.equal(each, whole) for each in parts(gathered))
    expected = in_order(chip, whole, ws[1], steps, blocks(block), fused_activation=ttnn.UnaryOpType.RELU)
    assert torch.equal(torch.cat([parts(each)[1] for each in halves], -1), expected)


def matmul_scatter(mesh, x, w, offset=(0, 6), staged=None, **options):
    (*batch, _), columns = x.shape, w.shape[-1]
    staging, out = (put(mesh, torch.zeros(*batch, each)) for each in (staged or columns, columns // mesh.shape[1]))
    options = {
        "program_config": config_2d((8, 2), 1, 1, 5),
        "num_links": 1,
        **NARROW,
        **synchronised(mesh, 3),
    } | options
    return ops.matmul_reduce_scatter_async(x, w, staging, out, 3, reduce_scatter_core_grid_offset=offset, **options)


def test_a_scattered_product_has_the_bits_of_linear_and_reduce_scatter(open_mesh):
    mesh = open_mesh(1, 4, "FABRIC_1D_RING")
    x, w, bias = (each_its_own(mesh, *shape)[1] for shape in ((40, 64), (64, 1280), (1, 1280)))
    product = ttnn.linear(x, w, bias=bias, program_config=config_2d((8, 2), 1, 1, 5), **NARROW)
    total = ops.reduce_scatter_minimal_async(product, dim=3, **synchronised(mesh, 3))
    assert same(all_values(matmul_scatter(mesh, x, w, bias=bias)), all_values([product, total]))
    with pytest.warns(ttnn.HazardWarning, match="ignores activation"):
        assert same(all_values(matmul_scatter(mesh, x, w, bias=bias, activation="relu")), all_values([product, total]))


def strided_scatter(mesh, x, w, offset=(0, 4), **options):
    options = {"config": blocks(1), **NARROW, **synchronised(mesh, 3)} | options
    return ops.minimal_matmul_strided_reduce_scatter_async(x, w, 3, reduce_scatter_core_grid_offset=offset, **options)


@pytest.mark.parametrize(
    ("options", "forward"),
    [
        ({}, ["01010101", "01010101"]),
        ({"num_workers_per_link": 2}, ["00110011", "00110011"]),
        ({"chunk_width_in_mm_blocks": 1}, ["00000000", "11111111"]),
        ({"config": blocks(1, (3, 2))}, ["01001001", "10110110"]),
    ],
)
def test_each_tile_of_a_strided_scatter_goes_round_in_its_workers_direction(open_mesh, chip, options, forward):
    mesh = open_mesh(1, 4, "FABRIC_1D_RING")
    product, out = strided_scatter(mesh, *(each_its_own(mesh, *shape)[1] for shape in ((64, 32), (32, 256))), **options)
    copies = [put(chip, each) for each in parts(product)]
    goes_forward = torch.tensor([[each == "1" for each in row] for row in forward]).kron(torch.ones(32, 32, dtype=bool))
    for owner, actual in enumerate(parts(out)):
        sums = []
        for side in (1, -1):
            total = copies[(owner + side) % 4]
            for distance in (2, 3, 4):
                total = ttnn.add(total, copies[(owner + side * distance) % 4])
            sums.append(read(total))
        assert torch.equal(actual, torch.where(goes_forward, *sums).chunk(4, -1)[owner])


def minimal_gather(mesh, x, w, **options):
    options = {"config": blocks(1), "num_workers_per_link": 2, **synchronised(mesh, 2)} | options
    return ops.all_gather_minimal_matmul_async(x, w, **options)


@pytest.mark.parametrize(
    ("call", "options", "kind", "message"),
    [
        (minimal_gather, {"config": blocks(2)}, ttnn.Refusal, r"one of \[1, 3\]"),
        (minimal_gather, {"num_workers_per_link": 1}, ttnn.Refusal, "2 cores that send"),
        (minimal_gather, {"config": blocks(1, (2, 8))}, ttnn.Refusal, "last row"),
        (minimal_gather, {"chunks": 3}, ttnn.Refusal, "chunks is 3"),
        (minimal_gather, {"chunks": 2, "chunk_sizes": [16, 112]}, ttnn.Refusal, "whole tiles"),
        (minimal_gather, {"dim": 3}, ttnn.Refusal, "dim=-1"),
        (minimal_gather, {"fuse_swiglu": True}, NotImplementedError, "fuse_swiglu"),
        (strided_gather, {"count": 2}, IndexError, "give 6"),
        (
            strided_gather,
            {"count": 1, "mm_signal_aggregator_mode": ttnn.MMSignalAggregatorMode.Off},
            IndexError,
            "give 2",
        ),
        (strided_gather, {"offset": (0, 1)}, ttnn.Refusal, "among those of the matmul"),
        (strided_gather, {"config": blocks(4)}, ttnn.Refusal, "at most that many"),
        (strided_gather, {"compute_kernel_config": None}, ttnn.Refusal, "give both"),
        (matmul_scatter, {"program_config": None}, ttnn.Refusal, "MultiCastProgramConfig"),
        (matmul_scatter, {"topology": LINE}, ttnn.Refusal, "only as Topology.Ring"),
        (matmul_scatter, {"offset": (0, 0)}, ttnn.Refusal, "among those of the matmul"),
        (matmul_scatter, {"staged": 64}, ttnn.Refusal, "persistent_intermediate_buffer .* overrun"),
        (strided_scatter, {"config": None}, ttnn.Refusal, "no default config"),
        (strided_scatter, {"memory_config_mm": L1}, ttnn.Refusal, "memory_config_mm=DRAM"),
        (strided_scatter, {"topology": LINE}, ttnn.Refusal, "only as Topology.Ring"),
    ],
)
def test_refusals(open_mesh, call, options, kind, message):
    mesh, depth = open_mesh(1, 4, "FABRIC_1D_RING"), 384 if "gather" in call.__name__ else 96
    with pytest.raises(kind, match=message):
        call(mesh, put(mesh, torch.zeros(1, 1, 32, 96)), put(mesh, torch.zeros(1, 1, depth, 128)), **options)


def test_a_scatters_output_buffer_that_is_still_being_read_is_a_race(open_mesh):
    mesh = open_mesh(1, 4, "FABRIC_1D_RING")
    x, w, out, *stagings = (put(mesh, torch.zeros(1, 1, 32, width)) for width in (32, 128, 32, 128, 128))

    def scatter_and_read(staging):
        options = {"program_config": config_2d((8, 2), 1, 1, 1), "num_links": 1}
        ttnn.neg(ops.matmul_reduce_scatter_async(x, w, staging, out, 3, semaphores(mesh, 3), (0, 6), **options)[1])

    scatter_and_read(stagings[0])
    with pytest.warns(ttnn.HazardWarning, match="reuses a persistent buffer"):
        scatter_and_read(stagings[1])


@pytest.fixture
def llamas_line(open_mesh):
    columns = ttnn.DispatchCoreConfig(axis=ttnn.DispatchCoreAxis.COL)
    with ttnn.machine("galaxy"):
        yield open_mesh(1, 4, dispatch_core_config=columns, trace_region_size=1 << 20)


@pytest.mark.parametrize("name", ON_LLAMAS_GRID)
def test_the_example_of_an_op_for_llamas_grid(llamas_line, open_mesh, name):
    declaration, mesh = DECLARED[name], llamas_line
    trial = Trial(declaration, declaration.examples[0], mesh, ttnn.bfloat16)
    expected = all_values(trial.check())
    ttnn.synchronize_device(mesh)
    with ttnn.backend("reference"), ttnn.compare() as report:
        assert same(all_values(trial.run()), expected)
    error = report.lines[0].own_error
    assert not report.gaps and (0 < error < declaration.error if declaration.error else error == 0)
    ttnn.synchronize_device(mesh)
    trace = ttnn.begin_trace_capture(mesh)
    traced = trial.run()
    ttnn.end_trace_capture(mesh, trace)
    ttnn.execute_trace(mesh, trace)
    assert same(all_values(traced), expected)
    with pytest.raises(ttnn.Refusal, match=r"DispatchCoreAxis.COL"):
        Trial(declaration, declaration.examples[0], open_mesh(1, 4), ttnn.bfloat16).run()


def test_llamas_gathered_matmul_takes_the_slices_in_one_direction(llamas_line, chip):
    """With one subblock, all of K is one block."""
    declaration = DECLARED["experimental.llama_all_gather_matmul_async"]
    trial = Trial(declaration, declaration.examples[0], llamas_line, ttnn.bfloat16)
    (xs, ws), out = map(parts, trial.call.given[:2]), trial.run(**NARROW)
    for device, actual in enumerate(parts(out)):
        order = [(device - distance) % 4 for distance in range(4)]
        x, w = torch.cat([xs[at] for at in order], -1), torch.cat([ws[device].chunk(4, 2)[at] for at in order], 2)
        expected = ttnn.matmul(put(chip, x), put(chip, w), program_config=config_2d((4, 1), 8, 1, 1), **NARROW)
        assert torch.equal(actual, read(expected))


def test_a_reversed_gather_reverses_only_whole_tiles(open_mesh):
    mesh = open_mesh(1, 2)
    values, x = each_its_own(mesh, 40, 64)
    out = ops.all_gather_async_reversed(x, dim=1, **synchronised(mesh, 2))
    assert all(torch.equal(each, torch.cat([values[1], values[0]], 1)) for each in parts(out))
    with pytest.warns(ttnn.HazardWarning, match="from first to last"):
        out = ops.all_gather_async_reversed(x, dim=2, **synchronised(mesh, 2))
    assert torch.equal(parts(out)[0], torch.cat([*values], 2))
    with pytest.raises(ttnn.Refusal, match="needs 4 dims"):
        ops.all_gather_async_reversed(put(mesh, torch.zeros(32, 64)), dim=0, **synchronised(mesh, 2))


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_multiply_during_transfers_and_give_the_same_bits(ranks):
    one, several = (
        output_of(meshtwin("run", "--ranks", count, PROGRAMS / "fused_siblings.py")) for count in (1, ranks)
    )
    assert one == several and len(one.splitlines()) == 6
