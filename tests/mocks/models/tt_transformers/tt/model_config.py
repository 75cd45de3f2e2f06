"""As much of tt-metal's model configuration as `from_model_args` reads, with Llama-70B's settings for 8x4."""

import math
from enum import Enum

import meshtwin as ttnn

OpGroup = Enum("OpGroup", "LI_FF1_FF3 LI_FF2")
TensorGroup = Enum("TensorGroup", "FF1_FF3 FF2 ACTIVATION")


class PerformancePreset:
    def get_tensor_dtype(self, decoder_id, tensor):
        return {TensorGroup.FF1_FF3: ttnn.bfloat4_b, TensorGroup.FF2: ttnn.bfloat8_b}.get(tensor)

    def get_math_fidelity(self, decoder_id, op, configuration):
        fidelity = ttnn.MathFidelity.LoFi if op is OpGroup.LI_FF1_FF3 else ttnn.MathFidelity.HiFi2
        return ttnn.WormholeComputeKernelConfig(math_fidelity=fidelity, math_approx_mode=False, packer_l1_acc=True)


def width_sharded(columns, rows, width):
    grid = ttnn.CoreGrid(x=columns, y=rows)
    return ttnn.create_sharded_memory_config([32, width], grid, ttnn.ShardStrategy.WIDTH, None, True)


def blocks(grid, k, m, n):
    sizes = {"compute_with_storage_grid_size": grid, "in0_block_w": k, "per_core_M": m, "per_core_N": n}
    return sizes | {"out_subblock_h": 1, "out_subblock_w": 1}


def decode(k, n):
    return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(**blocks((8, 2), k, 1, n), fuse_batch=True, mcast_in0=True)


def prefill(n):
    def for_rows(rows):
        fields = blocks((8, 4), 8, math.ceil(min(rows, 1024) / 128), n)
        return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(**fields, transpose_mcast=False, fuse_batch=False)

    return for_rows


class ModelArgs:
    max_batch_size, ccl_dtype, dummy_weights = 32, ttnn.bfloat8_b, False

    def __init__(self, dim, hidden_dim, cluster_shape=(8, 4)):
        self.dim, self.cluster_shape = dim, list(cluster_shape)
        self.hidden_dim = self.unpadded_hidden_dim = hidden_dim

    def ccl_topology(self):
        return ttnn.Topology.Linear

    def get_state_dict_prefix(self, module, layer):
        return f"layers.{layer}.feed_forward"

    def get_model_config(self):
        return {
            "DECODERS_OPTIMIZATIONS": PerformancePreset(),
            "FF1_3_TG_PROGCFG": decode(4, 7),
            "FF2_TG_PROGCFG": decode(7, 4),
            "PREFILL_MLP_W1_W3_PRG_CONFIG": prefill(28),
            "PREFILL_MLP_W2_PRG_CONFIG": prefill(32),
            "FF1_OUT_REDUCE_SCATTER_MEMCFG": width_sharded(7, 4, 128),
            "FF2_OUT_REDUCE_SCATTER_MEMCFG": width_sharded(8, 1, 256),
            "SHARDED_ATTN_INPUT_MEMCFG": width_sharded(8, 4, 64),
        }
