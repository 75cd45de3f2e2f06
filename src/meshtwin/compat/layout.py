"""TTNN's submodules. Each shows some of the package's names again, and a few have names of their own."""

from __future__ import annotations

import sys
from collections import ChainMap
from types import ModuleType
from typing import Any

from meshtwin.compat import (
    buffers,
    dot_access,
    golden,
    graph,
    inert,
    json_forms,
    model_preprocessing,
    module_args,
    pool_goldens,
    system,
    tracer,
)
from meshtwin.compat.graph import queries
from meshtwin.host.device import MemoryView
from meshtwin.host.group_norm_inputs import dram_group_norm_virtual_columns, find_max_tile_span
from meshtwin.ops._define.placeholders import stand_in, ttnn_names
from meshtwin.ops.kv_cache import older_names
from meshtwin.spec import enums
from meshtwin.spec.dtypes import ceil_div

_DEVICE = """
    Arch Device DispatchCoreType DispatchCoreAxis DispatchCoreConfig DEFAULT_L1_SMALL_SIZE DEFAULT_TRACE_REGION_SIZE
    open_device close_device CreateDevice CloseDevice synchronize_device GetDefaultDevice SetDefaultDevice
    GetPCIeDeviceID GetNumPCIeDevices GetNumAvailableDevices SubDevice SubDeviceId SubDeviceManagerId
    get_memory_view get_dram_alignment get_l1_alignment get_max_worker_l1_unreserved_size is_trace_capture_active
    ReadDeviceProfiler ClearKernelCache EnableMemoryReports DisableMemoryReports
"""
_TENSOR = """
    Tensor TensorSpec Tile DataType Layout StorageType MathFidelity MemoryConfig BufferType TensorMemoryLayout
    ShardSpec NdShardSpec ShardDistributionStrategy ShardOrientation CoreCoord CoreRange CoreRangeSet
"""
_MESH = "MeshDevice open_mesh_device close_mesh_device"
_DISTRIBUTED = f"""
    {_MESH} create_mesh_device get_num_devices get_device_ids get_num_pcie_devices get_pcie_device_ids
    TensorToMesh MeshToTensor ShardTensorToMesh ShardTensor2dMesh ReplicateTensorToMesh ConcatMeshToTensor
    ConcatMesh2dToTensor visualize_mesh_device
"""

SPACES = {
    "cluster": "ClusterType get_cluster_type",
    "core": "divup roundup create_sharded_memory_config num_cores_to_corerangeset is_tensor_storage_on_device",
    "database": "SQLITE_CONNECTION DEVICE_IDS_IN_DATABASE",
    "decorators": "get_golden_function get_fallback_function",
    "device": f"""
        {_DEVICE} is_wormhole_b0 is_blackhole is_grayskull manage_device init_device_compute_kernel_config
        DeallocateBuffers get_optimal_dram_bank_to_logical_worker_assignment
    """,
    "distributed": _DISTRIBUTED,
    "distributed.distributed": _DISTRIBUTED,
    "dot_access": "DotAccessDict make_dot_access_dict",
    "graph": """
        RunMode begin_graph_capture end_graph_capture end_graph_capture_to_file is_graph_capture_active
        extract_calltrace pretty_format pretty_print visualize enable_detailed_buffer_tracing
        disable_detailed_buffer_tracing REPORT_VERSION TensorInfo extract_output_tensors extract_output_info
        count_intermediate_and_output_tensors extract_peak_L1_memory_usage extract_resource_usage_per_core
        extract_total_duration_from_graph
    """,
    "graph_report": "import_report",
    "kv_cache": "fill_cache_for_user_ update_cache_for_token_",
    "model_preprocessing": """
        ParameterDict ParameterList make_parameter_dict move_to_device preprocess_model preprocess_model_parameters
        preprocess_linear_weight preprocess_linear_bias preprocess_layernorm_parameter preprocess_embedding_weight
        convert_torch_model_to_ttnn_model fold_batch_norm2d_into_conv2d infer_ttnn_module_args make_dot_access_dict
        ModuleArgs Conv2dArgs ConvTranspose2dArgs MaxPool2dArgs GroupNormArgs
    """,
    "operation_tracer": "_ENABLE_TRACE",
    "operations": "",
    "operations.activations": "get_golden_function_for_activation",
    "operations.ccl": "Topology",
    "operations.conv2d": "Conv2dConfig Conv2dSliceConfig PaddingMode get_conv_output_dim",
    "operations.core": "from_torch to_torch to_device from_device as_tensor load_tensor dump_tensor",
    "operations.embedding": "EmbeddingsType",
    "operations.matmul": """
        MatmulMultiCoreReuseProgramConfig MatmulMultiCoreReuseMultiCastProgramConfig
        MatmulMultiCoreReuseMultiCast1DProgramConfig MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig
        MatmulMultiCoreReuseMultiCastBatchedDRAMShardedProgramConfig
    """,
    "operations.moreh": "norm",
    "operations.normalization": """
        LayerNormDefaultProgramConfig LayerNormShardedMultiCoreProgramConfig SoftmaxDefaultProgramConfig
        SoftmaxShardedMultiCoreProgramConfig create_group_norm_input_mask create_group_norm_weight_bias_rm
        dram_group_norm_virtual_columns dram_group_norm_params_from_torch get_group_norm_cores_across_channel
        find_max_tile_span
    """,
    "operations.pool": """
        golden_maxpool2d golden_avg_pool2d golden_global_avg_pool2d golden_adaptive_avg_pool2d
        golden_adaptive_max_pool2d golden_upsample golden_grid_sample golden_rotate
    """,
    "operations.reduction": "ReduceType",
    "operations.transformer": "SDPAProgramConfig",
    "tracer": "trace visualize disable_tracing is_tracing_enabled",
    "types": f"""
        {_TENSOR} Shape CoreGrid MeshShape MeshCoordinate QueueId ShardStrategy UnaryOpType UnaryWithParam
        WormholeComputeKernelConfig BlackholeComputeKernelConfig DeviceComputeKernelConfig
        TILE_SIZE TILE_LAYOUT ROW_MAJOR_LAYOUT
        DRAM_MEMORY_CONFIG L1_MEMORY_CONFIG float32 bfloat16 bfloat8_b bfloat4_b int32 uint32 uint16 uint8
    """,
    "_ttnn": "",
    "_ttnn.activation": "UnaryOpType UnaryWithParam",
    "_ttnn.cluster": "ClusterType get_cluster_type",
    "_ttnn.device": f"{_DEVICE} DEFAULT_WORKER_L1_SIZE get_arch_name MemoryView",
    "_ttnn.events": "MeshEvent record_event wait_for_event event_synchronize",
    "_ttnn.fabric": "FabricConfig FabricRouterConfig set_fabric_config get_fabric_config",
    "_ttnn.global_semaphore": "global_semaphore create_global_semaphore get_global_semaphore_address",
    "_ttnn.multi_device": f"{_MESH} MeshShape MeshCoordinate SystemMeshDescriptor get_device_tensors",
    "_ttnn.operations": "",
    "_ttnn.operations.ccl": "Topology",
    "_ttnn.operations.experimental": "",
    "_ttnn.operations.experimental.ccl_experimental": "GlobalSemaphoreArg",
    "_ttnn.reports": "get_buffers get_buffer_pages BufferInfo BufferPageInfo",
    "_ttnn.tensor": f"{_TENSOR} dump_tensor_flatbuffer load_tensor_flatbuffer",
    "_ttnn.types": "Shape CoreGrid QueueId",
}

_OWN = {"_ttnn.reports": [buffers], "graph": [graph, queries], "tracer": [tracer]}  # two have a `visualize`


class _Space(ModuleType):
    __all__: list[str]

    def __getattr__(self, name: str) -> Any:
        here = self.__name__.replace("meshtwin", "ttnn", 1)
        return stand_in(here, name, lambda: [each for each in vars(self) if not each.startswith("__")], here)


def roundup(a: int, b: int) -> int:
    """The least multiple of b that is at least a."""
    return ceil_div(a, b) * b


def other_spaces() -> list[str]:
    """TTNN's submodules that hold only placeholders, and names of the package."""
    paths = [each.removeprefix("ttnn.") for each in ttnn_names() if each.islower() and each != "ttnn"]
    return [each for each in paths if each not in (*SPACES, "experimental", "transformer")]


def lay_out(package: dict[str, Any]) -> None:
    """Add the submodules to the package, whose names these are."""
    golden.label_ops(package)
    json_forms.attach()
    renamed = {
        "BlackholeComputeKernelConfig": package["WormholeComputeKernelConfig"],
        "DeallocateBuffers": buffers.DeallocateBuffers,
        "GlobalSemaphoreArg": package["global_semaphore"],
        "MemoryView": MemoryView,
        "divup": ceil_div,
        "dram_group_norm_virtual_columns": dram_group_norm_virtual_columns,
        "find_max_tile_span": find_max_tile_span,
        "norm": package["moreh_norm"],
        "roundup": roundup,
        "dump_tensor_flatbuffer": package["dump_tensor"],
        "load_tensor_flatbuffer": package["load_tensor"],
    }
    known = ChainMap(
        package,
        renamed,
        vars(pool_goldens),
        *map(vars, (enums, dot_access, golden, inert, model_preprocessing, module_args, older_names, system)),
    )
    for name in ttnn_names()["ttnn.UnaryOpType"].keys() - enums.UnaryOpType.__members__.keys():
        setattr(enums.UnaryOpType, name, stand_in("ttnn.UnaryOpType", name, list))
    for path, names in (SPACES | dict.fromkeys(other_spaces(), "")).items():
        space = sys.modules[f"meshtwin.{path}"] = _Space(f"meshtwin.{path}")
        space.__path__, space.__all__ = [], names.split()
        own = ChainMap(*map(vars, _OWN.get(path, ())), known)
        vars(space).update({name: own[name] for name in space.__all__})
        parent, _, last = space.__name__.rpartition(".")
        setattr(sys.modules[parent], last, space)
