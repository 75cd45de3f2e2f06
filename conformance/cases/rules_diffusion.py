"""The collectives of diffusion models on a T3K: halos, resharding, ring attention and broadcast."""

from functools import partial

import torch
import ttnn

from cases.builders import BF4, BF8, BF16, DRAM, F32, L1, ROW_MAJOR, TILE, compute, label, same_buffer, semaphores, sharded, zeros

MESH, FABRIC, VALUES = (2, 4), "FABRIC_1D", False
VIDEO = 1, 3, 4, 6, 32


def split(mesh, shape, dims, dtype=BF16, layout=ROW_MAJOR, memory=DRAM):
    """Zeros, of this shape on each device."""
    whole = list(shape)
    for dim, count in zip(dims, mesh.shape):
        if dim is not None:
            whole[dim] *= count
    mapper = ttnn.ShardTensor2dMesh(mesh, tuple(mesh.shape), dims)
    host = ttnn.from_torch(torch.zeros(whole), dtype=dtype, layout=layout, mesh_mapper=mapper)
    return ttnn.to_device(host, mesh, memory_config=memory)


def pad(mesh, shape=VIDEO, dim=(2,), left=(1,), right=(2,), mode="zeros", axes=(1,), counters=1, barriers=1, into=None,
        dtype=BF16, layout=ROW_MAJOR, memory=DRAM, **options):
    x = split(mesh, shape, (None, 0) if len(shape) < 4 else (3, 2), dtype, layout, memory)
    buffer = into and zeros(mesh, **{"layout": ROW_MAJOR, **into})
    out = ttnn.experimental.neighbor_pad_async(
        x, list(dim), list(left), list(right), mode, list(axes), semaphores(mesh, counters), semaphores(mesh, barriers),
        persistent_output_buffer=buffer, **options)
    return {"out": out, "label": label(out), "in_buffer": buffer is not None and same_buffer(out, buffer)}


def pads():
    both = dict(dim=(2, 3), left=(1, 2), right=(2, 1), axes=(1, 0), counters=2)
    fits = dict(shape=(1, 3, 7, 6, 32))
    yield from dict(
        plain={}, replicate=dict(mode="replicate"), reflect=dict(mode="reflect"), columns=dict(dim=(3,), axes=(0,)),
        first_dim=dict(dim=(0,), right=(0,)), last_dim=dict(dim=(4,)), negative_dim=dict(dim=(-3,)), matrix=dict(shape=(4, 32), dim=(0,)),
        nothing=dict(left=(0,), right=(0,)), whole_part=dict(left=(4,), right=(4,)), beyond_left=dict(left=(5,)),
        beyond_right=dict(right=(5,)), axis_2=dict(axes=(2,)), no_dims=dict(dim=(), left=(), right=(), axes=()),
        three_dims=dict(dim=(1, 2, 3), left=(1,) * 3, right=(1,) * 3, axes=(0, 1, 0)), long_left=dict(left=(1, 1)),
        long_right=dict(right=(1, 1)), long_axes=dict(axes=(0, 1)), no_counter=dict(counters=0), no_barrier=dict(barriers=0),
        more_semaphores=dict(counters=3, barriers=2), tiles=dict(layout=TILE), f32=dict(dtype=F32), u32=dict(dtype=ttnn.uint32),
        narrow=dict(shape=(1, 3, 4, 6, 3)), in_l1=dict(memory=L1), to_l1=dict(memory_config=L1),
        shards=dict(memory=sharded("HEIGHT", (2, 1), (36, 32))), to_shards=dict(memory_config=sharded("HEIGHT", (2, 1), (63, 32))),
        ring=dict(topology=ttnn.Topology.Ring), no_topology=dict(topology=None), one_link=dict(num_links=[1]), no_link=dict(num_links=[0]),
        two_links=dict(num_links=[2]), three_links=dict(num_links=[3]), idle_link=dict(num_links=[2], dim=(1,), axes=(0,)),
        spare_links=dict(num_links=[1, 1]),
        both=both, both_replicate=both | dict(mode="replicate"), both_one_counter=both | dict(counters=1),
        both_one_link=both | dict(num_links=[1]), both_no_link=both | dict(num_links=[1, 0]), both_reversed=both | dict(dim=(3, 2)),
        both_same_dim=both | dict(dim=(2, 2)), both_last=both | dict(dim=(2, 4)), both_apart=both | dict(dim=(1, 3)),
        both_beyond=both | dict(left=(1, 7)), both_same_axis=both | dict(axes=(1, 1)),
        into=dict(into=fits), into_small=dict(into=dict(shape=VIDEO)), into_f32=dict(into=fits | dict(dtype=F32)),
        into_l1=dict(into=fits | dict(memory=L1)), into_l1_asked=dict(into=fits | dict(memory=L1), memory_config=L1),
        masked=dict(logical_h=13), masked_beyond=dict(logical_h=99), front=dict(t_front_pad=2), front_both=both | dict(t_front_pad=2, logical_h=13),
        front_batch=dict(t_front_pad=2, shape=(2, 3, 4, 6, 32)), front_dim_0=dict(t_front_pad=2, dim=(0,), right=(0,)),
        front_dim_1=dict(t_front_pad=2, dim=(1,)), front_dim_1_batch=dict(t_front_pad=2, dim=(1,), shape=(2, 3, 4, 6, 32)),
        front_dim_3=dict(t_front_pad=2, dim=(3,)), front_into=dict(t_front_pad=2, into=dict(shape=(1, 5, 7, 6, 32))),
    ).items()


def reshard(mesh, shape=(6, 2, 3, 32), dim=0, offset=2, size=20, axis=1, dtype=BF16, layout=ROW_MAJOR, memory=DRAM, **options):
    x = split(mesh, shape, (None, 0), dtype, layout, memory)
    out = ttnn.experimental.slice_reshard_async(x, dim, offset, size, axis, *semaphores(mesh, 2), **options)
    return {"out": out, "label": label(out)}


def reshards():
    yield from dict(
        plain={}, same=dict(offset=0, size=24), longer=dict(size=28), columns=dict(axis=0, size=10), uneven=dict(size=21),
        far=dict(offset=14, size=8), short=dict(offset=0, size=4), dim_1=dict(dim=1), negative_dim=dict(dim=-4), axis_2=dict(axis=2),
        tiles=dict(layout=TILE), f32=dict(dtype=F32), in_l1=dict(memory=L1), to_l1=dict(memory_config=L1),
        shards=dict(memory=sharded("HEIGHT", (2, 1), (18, 32))), rank_2=dict(shape=(6, 32)), rank_3=dict(shape=(6, 2, 32)),
        rank_5=dict(shape=(6, 2, 3, 2, 32)), one_row=dict(shape=(6, 1, 1, 32)), ring=dict(topology=ttnn.Topology.Ring),
        no_link=dict(num_links=0), default_links=dict(num_links=None), two_links=dict(num_links=2), three_links=dict(num_links=3),
    ).items()


def attention(mesh, rows=64, joint=40, width=64, axis=1, dtype=BF16, chunks=(32, 64), grid=(8, 6), counters=2, changed={}, **options):
    """`changed` has other arguments of `split` for some of the tensors."""
    count, along = mesh.shape[axis], [(2, 1), (1, 2)][axis]
    everywhere = tuple(None if dim == 2 else dim for dim in along)

    def tensor(name, rows, dims):
        return split(mesh, **{"shape": (1, 2, rows, width), "dims": dims, "dtype": dtype, "layout": TILE, **changed.get(name, {})})

    own = [tensor(name, rows, along) for name in "qkv"]
    second = [] if joint is None else [tensor(f"joint_{name}", joint, everywhere) for name in "qkv"]
    config = ttnn.SDPAProgramConfig(compute_with_storage_grid_size=grid, q_chunk_size=chunks[0], k_chunk_size=chunks[1], exp_approx_mode=False)
    results = ttnn.transformer.ring_joint_scaled_dot_product_attention(*own, *second, **dict(
        persistent_output_buffer_k=tensor("buffer_k", rows * count, everywhere),
        persistent_output_buffer_v=tensor("buffer_v", rows * count, everywhere),
        joint_strategy="rear", logical_n=rows * count - 7, program_config=config, dim=2,
        multi_device_global_semaphore=semaphores(mesh, counters), num_links=1, cluster_axis=axis, mesh_device=mesh,
        topology=ttnn.Topology.Linear, ccl_core_grid_offset=(0, 6)) | options)
    return dict(zip(("out", "joint", "statistics"), results), labels=[label(each) for each in results])


def attentions():
    def each(names, **fields):
        return dict(changed={name: fields for name in names.split()})

    wide = dict(compute_kernel_config=compute(fp32=True))
    yield from dict(
        plain={}, columns=dict(axis=0), empty_joint=dict(joint=0), no_joint=dict(joint=None), bf8=dict(dtype=BF8), bf4=dict(dtype=BF4),
        f32=dict(dtype=F32), fp32_dest=wide, scale=dict(scale=0.125), inexact_scale=dict(scale=0.1), ragged=dict(rows=40),
        ragged_width=dict(width=40), whole=dict(logical_n=256), too_long=dict(logical_n=257), idle_device=dict(logical_n=192),
        idle_devices=dict(logical_n=20), no_keys=dict(logical_n=0), front=dict(joint_strategy="front"), dim_3=dict(dim=3), dim_1=dict(dim=1),
        negative_dim=dict(dim=-2), odd_q_chunk=dict(chunks=(48, 64)), odd_k_chunk=dict(chunks=(32, 48)), long_chunks=dict(chunks=(128, 512)),
        huge_chunks=dict(chunks=(1024, 1024)), overlap=dict(ccl_core_grid_offset=(0, 5)), big_grid=dict(grid=(9, 6)),
        by_column=dict(grid=(7, 7), ccl_core_grid_offset=(7, 0), use_column_major_ccl=True),
        by_column_overlap=dict(ccl_core_grid_offset=(7, 0), use_column_major_ccl=True), one_counter=dict(counters=1),
        three_counters=dict(counters=3), ring=dict(topology=ttnn.Topology.Ring), no_link=dict(num_links=0), three_links=dict(num_links=3),
        whole_joint=dict(logical_l=40), q_in_l1=each("q", memory=L1), kv_in_l1=each("k v", memory=L1), joint_in_l1=each("joint_k", memory=L1),
        buffers_in_l1=each("buffer_k buffer_v", memory=L1), row_major=each("q", layout=ROW_MAJOR),
        kv_bf8=each("k v buffer_k buffer_v", dtype=BF8), joint_bf8=each("joint_q joint_k joint_v", dtype=BF8),
        buffers_bf8=each("buffer_k buffer_v", dtype=BF8), short_buffers=each("buffer_k buffer_v", shape=(1, 2, 224, 64)),
        long_buffers=each("buffer_k buffer_v", shape=(1, 2, 512, 64)), buffers_heads=each("buffer_k buffer_v", shape=(1, 4, 256, 64)),
        short_q=each("q", shape=(1, 2, 32, 64)), long_q=each("q", shape=(1, 2, 128, 64)),
        short_joint_q=each("joint_q", shape=(1, 2, 8, 64)), joint_heads=each("joint_q joint_k joint_v", shape=(1, 1, 40, 64)),
        joint_width=each("joint_q joint_k joint_v", shape=(1, 2, 40, 32)), more_q_heads=each("q joint_q", shape=(1, 4, 64, 64)) | dict(joint=64),
    ).items()


def broadcast(mesh, sender=(0, 1), axis=1, shape=(1, 1, 40, 64), dtype=BF16, layout=TILE, memory=DRAM, **options):
    out = ttnn.broadcast(split(mesh, shape, (0, 1), dtype, layout, memory), ttnn.MeshCoordinate(*sender), cluster_axis=axis, **options)
    return {"out": out, "label": label(out)}


def broadcasts():
    yield from dict(
        plain={}, columns=dict(axis=0), no_axis=dict(axis=None), off_mesh=dict(sender=(0, 4)), row_major=dict(layout=ROW_MAJOR),
        bf8=dict(dtype=BF8), to_l1=dict(memory_config=L1), shards=dict(memory=sharded("WIDTH", (2, 1), (64, 32))),
        no_link=dict(num_links=0), three_links=dict(num_links=3), ring=dict(topology=ttnn.Topology.Ring),
    ).items()


def cases(seed):
    for prefix, program, settings in (("pad", pad, pads), ("reshard", reshard, reshards), ("attention", attention, attentions),
                                      ("broadcast", broadcast, broadcasts)):
        for name, options in settings():
            unsafe = "unsafe-" * (name in ("off_mesh", "joint_heads"))  # the chip would hang, or read past a tensor
            yield f"{unsafe}{prefix}-{name.replace('_', '-')}", partial(program, **options)
