"""l1_loss and mse_loss: a difference with a fused activation, and perhaps its sum or mean."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.eltwise.binary import subtract
from meshtwin.ops.reduction import reductions
from meshtwin.runtime.operands import Operand
from meshtwin.spec import LossReductionMode, MemoryConfig, UnaryOpType, UnaryWithParam


def _loss(name: str, activation: UnaryOpType, ideal: Callable[..., torch.Tensor], doc: str) -> Callable[..., Any]:
    def rule(
        input_reference: Operand,
        input_prediction: Operand,
        *,
        reduction: LossReductionMode = LossReductionMode.NONE,
        memory_config: MemoryConfig | None = None,
        output_tensor: Operand | None = None,
    ) -> Any:
        where = {"memory_config": memory_config, "output_tensor": output_tensor}
        errors = subtract(input_reference, input_prediction, activations=[UnaryWithParam(activation)], **where)
        if reduction is LossReductionMode.NONE:
            return errors
        total = reductions.sum if reduction is LossReductionMode.SUM else reductions.mean
        return total(errors, memory_config=memory_config or input_reference.memory_config)

    def meaning(a: torch.Tensor, b: torch.Tensor, reduction: LossReductionMode | str = "none") -> torch.Tensor:
        return ideal(a, b, reduction=reduction if isinstance(reduction, str) else reduction.name.lower())

    return op(example(Like(), Like()), ideal=meaning, verified="scans", name=name, doc=doc, error=0.01)(rule)


l1_loss = _loss("l1_loss", UnaryOpType.ABS, F.l1_loss, "The absolute differences, or their mean or sum.")
mse_loss = _loss("mse_loss", UnaryOpType.SQUARE, F.mse_loss, "The squared differences, or their mean or sum.")
