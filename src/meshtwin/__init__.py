"""TTNN's API on any machine, with the chips' arithmetic: `import meshtwin as ttnn`. See docs/reference/api.md."""

from importlib import import_module as _import_module

from meshtwin import compat, experimental, spec, transformer
from meshtwin.compat import *  # noqa: F403
from meshtwin.compat.layout import lay_out as _lay_out
from meshtwin.host.correlation import pearson_correlation_coefficient
from meshtwin.host.device import (
    GetDefaultDevice,
    SetDefaultDevice,
    close_device,
    close_mesh_device,
    create_global_semaphore,
    get_arch_name,
    get_fabric_config,
    get_memory_view,
    get_num_devices,
    open_device,
    open_mesh_device,
    reset_global_semaphore_value,
    set_fabric_config,
    synchronize_device,
)
from meshtwin.host.download import from_device, is_tensor_storage_on_device, to_torch
from meshtwin.host.files import as_tensor, dump_tensor, load_tensor
from meshtwin.host.group_norm_inputs import (
    create_group_norm_input_mask,
    create_group_norm_input_negative_mask,
    create_group_norm_weight_bias_rm,
    determine_expected_group_norm_dram_grid_size,
    determine_expected_group_norm_sharded_config_and_grid_size,
    dram_group_norm_params_from_torch,
    get_group_norm_cores_across_channel,
)
from meshtwin.host.landing import allocate_tensor_on_host, copy_device_to_host_tensor
from meshtwin.host.methods import attach as _attach_methods
from meshtwin.host.parts import aggregate_tensor, combine_device_tensors, distribute_tensor, from_host_shards
from meshtwin.host.placement import (
    ConcatMesh2dToTensor,
    ConcatMeshToTensor,
    MeshToTensor,
    ReplicateTensorToMesh,
    ShardTensor2dMesh,
    ShardTensorToMesh,
    TensorToMesh,
    create_mesh_composer,
    create_mesh_mapper,
    get_device_tensors,
)
from meshtwin.host.printing import set_printoptions
from meshtwin.host.reciprocals import create_layer_norm_reciprocals
from meshtwin.host.residence import get_memory_config, is_sharded, move, reallocate, to_dtype
from meshtwin.host.sampling_grids import prepare_grid_sample_grid
from meshtwin.host.traces import begin_trace_capture, end_trace_capture, execute_trace, release_trace
from meshtwin.host.upload import copy_host_to_device_tensor, from_torch, to_device
from meshtwin.ops._define.catalogue import declared_in as _declared_in
from meshtwin.ops._define.core_lists import (
    corerange_to_cores,
    grid_to_cores,
    num_cores_to_corerangeset_in_subcoregrids,
    split_work_to_cores,
)
from meshtwin.ops._define.declaration import DECLARED as _DECLARED
from meshtwin.ops._define.eager import keep_eager as _keep_eager
from meshtwin.ops._define.placeholders import stand_in as _stand_in
from meshtwin.ops.conv.preparing import (
    prepare_conv_bias,
    prepare_conv_transpose2d_bias,
    prepare_conv_transpose2d_weights,
    prepare_conv_weights,
)
from meshtwin.ops.creation.creation import (
    allocate_tensor_on_device,
    arange,
    deallocate,
    empty,
    empty_like,
    from_buffer,
    full,
    ones,
    zeros,
)
from meshtwin.ops.creation.draws import uniform
from meshtwin.ops.creation.filled import moreh_full
from meshtwin.ops.creation.random_tensors import rand, randn
from meshtwin.ops.matmul.choices import MatmulChoice, matmul_configs
from meshtwin.ops.matmul.explain import MatmulExplanation, explain_matmul, matmul_output_spec
from meshtwin.ops.reduction.sampling import manual_seed
from meshtwin.reports.comparison import Comparison, compare
from meshtwin.reports.memory import MemoryUse, memory_use
from meshtwin.reports.time import TimeEstimate, estimate_time
from meshtwin.runtime.dry import dry_run, is_dry_run
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.profile import Profile, ProfiledOp, profile
from meshtwin.runtime.queues import command_queue, get_current_command_queue_id_for_thread
from meshtwin.runtime.semaphore import GlobalSemaphore as global_semaphore
from meshtwin.runtime.settings import backend, get_backend, get_machine, get_numerics, machine, numerics
from meshtwin.runtime.tensor import Tensor, TensorTopology
from meshtwin.spec import *  # noqa: F403
from meshtwin.spec.public import TensorSpec  # type: ignore[assignment]  # noqa: F401

Device = MeshDevice
CppMeshToTensor, CppTensorToMesh = MeshToTensor, TensorToMesh
replicate_tensor_to_mesh_mapper, shard_tensor_to_mesh_mapper = ReplicateTensorToMesh, ShardTensorToMesh
concat_mesh_to_tensor_composer = ConcatMeshToTensor

__all__ = [
    "Comparison",
    "ConcatMesh2dToTensor",
    "ConcatMeshToTensor",
    "CppMeshToTensor",
    "CppTensorToMesh",
    "Device",
    "GetDefaultDevice",
    "MatmulChoice",
    "MatmulExplanation",
    "MemoryUse",
    "MeshDevice",
    "MeshToTensor",
    "Profile",
    "ProfiledOp",
    "ReplicateTensorToMesh",
    "SetDefaultDevice",
    "ShardTensor2dMesh",
    "ShardTensorToMesh",
    "Tensor",
    "TensorToMesh",
    "TensorTopology",
    "TimeEstimate",
    "aggregate_tensor",
    "allocate_tensor_on_device",
    "allocate_tensor_on_host",
    "arange",
    "as_tensor",
    "backend",
    "begin_trace_capture",
    "close_device",
    "close_mesh_device",
    "combine_device_tensors",
    "command_queue",
    "compare",
    "concat_mesh_to_tensor_composer",
    "copy_device_to_host_tensor",
    "copy_host_to_device_tensor",
    "corerange_to_cores",
    "create_global_semaphore",
    "create_group_norm_input_mask",
    "create_group_norm_input_negative_mask",
    "create_group_norm_weight_bias_rm",
    "create_layer_norm_reciprocals",
    "create_mesh_composer",
    "create_mesh_mapper",
    "deallocate",
    "determine_expected_group_norm_dram_grid_size",
    "determine_expected_group_norm_sharded_config_and_grid_size",
    "distribute_tensor",
    "dram_group_norm_params_from_torch",
    "dry_run",
    "dump_tensor",
    "empty",
    "empty_like",
    "end_trace_capture",
    "estimate_time",
    "execute_trace",
    "experimental",
    "explain_matmul",
    "from_buffer",
    "from_device",
    "from_host_shards",
    "from_torch",
    "full",
    "get_arch_name",
    "get_backend",
    "get_current_command_queue_id_for_thread",
    "get_device_tensors",
    "get_fabric_config",
    "get_group_norm_cores_across_channel",
    "get_machine",
    "get_memory_config",
    "get_memory_view",
    "get_num_devices",
    "get_numerics",
    "global_semaphore",
    "grid_to_cores",
    "is_dry_run",
    "is_sharded",
    "is_tensor_storage_on_device",
    "load_tensor",
    "machine",
    "manual_seed",
    "matmul_configs",
    "matmul_output_spec",
    "memory_use",
    "moreh_full",
    "move",
    "num_cores_to_corerangeset_in_subcoregrids",
    "numerics",
    "ones",
    "open_device",
    "open_mesh_device",
    "pearson_correlation_coefficient",
    "prepare_conv_bias",
    "prepare_conv_transpose2d_bias",
    "prepare_conv_transpose2d_weights",
    "prepare_conv_weights",
    "prepare_grid_sample_grid",
    "profile",
    "rand",
    "randn",
    "reallocate",
    "release_trace",
    "replicate_tensor_to_mesh_mapper",
    "reset_global_semaphore_value",
    "set_fabric_config",
    "set_printoptions",
    "shard_tensor_to_mesh_mapper",
    "split_work_to_cores",
    "synchronize_device",
    "to_device",
    "to_dtype",
    "to_torch",
    "transformer",
    "uniform",
    "zeros",
]
__all__ += spec.__all__
__all__ += compat.__all__
__all__ += _declared_in("")
globals().update(_declared_in(""))
_attach_methods()
_lay_out(globals())
_keep_eager([*map(globals().get, __all__), *(each.function for each in _DECLARED.values())])


def __getattr__(name: str) -> object:
    if name in ("nn", "models", "ranks"):
        return _import_module(f"meshtwin.{name}")
    if name == "ttnn":  # TTNN's package imports itself, and models reach through that name.
        return _import_module("meshtwin")
    if name == "load_ipython_extension":  # for `%load_ext meshtwin`
        return _import_module("meshtwin.cli.jupyter").load_ipython_extension
    return _stand_in("ttnn", name, lambda: [*__all__, *(each for each in _DECLARED if "." in each)])
