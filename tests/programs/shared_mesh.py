"""What every rank must see. Each writes its findings to a file in the folder that the argument names."""

import json
import os
import runpy
import sys
from pathlib import Path

import torch
import ttnn

from meshtwin.nn import MLP2D, AllGatherLinear, LazyWeight

transformer = runpy.run_path(str(Path(__file__).parent.parent / "transformer.py"))

folder, seen = Path(sys.argv[1]), {}
torch.manual_seed(0)
ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D_RING)
for shape in [(1, 1), (1, 2)]:  # fewer devices than ranks
    mesh = ttnn.open_mesh_device(ttnn.MeshShape(*shape))
    x = ttnn.from_torch(
        torch.randn(4, 40), layout=ttnn.TILE_LAYOUT, device=mesh, mesh_mapper=ttnn.ShardTensorToMesh(mesh, 0)
    )
    try:
        x @ x
    except ttnn.Refusal as refusal:
        seen[f"refusal on {shape}"] = str(refusal)
    ttnn.dump_tensor(folder / "x", ttnn.silu(x))
    seen[f"parts on {shape}"] = [
        ttnn.to_torch(each).tolist() for each in ttnn.get_device_tensors(ttnn.load_tensor(folder / "x", device=mesh))
    ]
    ttnn.dump_tensor(folder / "padded", ttnn.fill_implicit_tile_padding(x, 7))
    last = ttnn.get_device_tensors(ttnn.load_tensor(folder / "padded", device=mesh))[-1]
    assert last.to_torch_with_padded_shape()[-1].eq(7).all()

linear = AllGatherLinear(LazyWeight(torch.randn(200, 50)), mesh_device=ttnn.open_mesh_device(ttnn.MeshShape(1, 5)))
seen["fused, in bands"] = linear.run_torch(torch.randn(300, 200)).tolist()
mesh, weights = ttnn.open_mesh_device(ttnn.MeshShape(2, 4)), torch.randn(3, 256, 256)
for turn in ("converted", "cached"):
    layer = MLP2D(*(LazyWeight(each, (folder, "w")) for each in weights), mesh_device=mesh)
    seen[turn] = layer.run_torch(torch.ones(3, 256)).tolist()
for shape in [(1, 8), (2, 2)]:
    model = transformer["random_transformer"](ttnn.open_mesh_device(ttnn.MeshShape(*shape)), users=2, prefill_chunk=64)
    seen[f"a whole model on {shape}"] = transformer["converse"](model).tolist()

(folder / f"rank{ttnn.ranks.rank()}of{ttnn.ranks.count()}.json").write_text(json.dumps(seen))
if sys.platform == "linux" and "MASTER_ADDR" in os.environ:
    sockets = {
        os.path.realpath(each).split("[")[-1].rstrip("]")
        for pid in (os.getpid(), os.getppid())
        for each in Path(f"/proc/{pid}/fd").iterdir()
    }
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    print(sorted({row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in sockets}))
