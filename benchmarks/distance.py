"""How far `fast` lies from `exact`, and each from float64, for normal bfloat16 operands of 64 x 4096 x 1024."""

import torch

import meshtwin as ttnn
from meshtwin.models.evaluate.stages import relative_error

torch.manual_seed(0)
chip, values = ttnn.open_device(device_id=0), [torch.randn(64, 4096).bfloat16(), torch.randn(4096, 1024).bfloat16()]
operands, true = (
    [ttnn.from_torch(each, layout=ttnn.TILE_LAYOUT, device=chip) for each in values],
    values[0].double() @ values[1].double(),
)
print(
    "| register | fidelity | `fast` from `exact` | `exact` from float64 | `fast` from float64 |\n|---|---|---|---|---|"
)
for bits, dtype in ((16, ttnn.bfloat16), (32, ttnn.float32)):
    for fidelity in ("LoFi", "HiFi2", "HiFi3", "HiFi4"):
        config = ttnn.WormholeComputeKernelConfig(
            math_fidelity=ttnn.MathFidelity[fidelity], fp32_dest_acc_en=bits == 32, packer_l1_acc=True
        )
        results = []
        for numerics in ("exact", "fast"):
            with ttnn.numerics(numerics):
                results.append(ttnn.to_torch(ttnn.matmul(*operands, dtype=dtype, compute_kernel_config=config)))
        exact, fast = results
        errors = (f"{relative_error(*pair):.3%}" for pair in ((fast, exact), (exact, true), (fast, true)))
        print(f"| {bits}-bit | {fidelity} | {' | '.join(errors)} |")
