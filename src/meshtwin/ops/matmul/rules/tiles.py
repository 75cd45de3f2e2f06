"""Matmuls of tiles that are small or transposed. This follows TTNN's source; no recording has one."""

from __future__ import annotations

from meshtwin.ops.matmul.rules.blocking import Blocking
from meshtwin.ops.matmul.rules.problem import Problem
from meshtwin.ops.matmul.rules.request import Request
from meshtwin.spec import TILE_SIZE, DataType, MemoryConfig, Refusal, TensorSpec, Tile
from meshtwin.spec.tensor import FULL_TILE

_HALF = TILE_SIZE // 2


def product_tile(request: Request, guesses: list[str]) -> Tile:
    """The tile that the kernel makes: as high as A's, and as wide as B's."""
    a, b = request.a.tile, request.b.tile
    if a == b == FULL_TILE:
        return FULL_TILE
    height, a_depth = a.tile_shape[:: -1 if request.transpose_a else 1]
    b_depth, width = b.tile_shape[:: -1 if request.transpose_b else 1]
    tiles = f"input_tensor_a has {a} and input_tensor_b has {b}"
    if a_depth != TILE_SIZE or b_depth != TILE_SIZE or width < _HALF:
        raise Refusal(f"{tiles}, but a matmul needs tiles of 32 along K, and of 16 or 32 along N; make them so")
    if width == _HALF and b.transpose_of_faces != request.transpose_b:
        raise Refusal(
            f"{tiles}, but the kernel cannot transpose a tile that is 16 along N; use 32, or do not transpose"
        )
    if request.a.dtype is DataType.BFLOAT4_B and height < 4:
        raise Refusal(f"{tiles}, but bfloat4_b needs tiles that are at least 4 high; use those, or another dtype")
    if a.transpose_of_faces:
        raise NotImplementedError(
            f"{tiles}, and only input_tensor_b's may be transposed here; leave out transpose_tile"
        )
    if len(request.b.shape) < 2:
        raise NotImplementedError(f"{tiles}, which is not implemented for a vector; give input_tensor_b two dims")
    if request.core_grid is not None and (height, width) != FULL_TILE.tile_shape:
        raise NotImplementedError(f"{tiles}, which is not implemented with core_grid; pass a program_config")
    guesses.append("tiles that are small or transposed")
    return Tile((height, width))


def output_tile(request: Request, made: Tile, memory: MemoryConfig) -> Tile:
    """The caller's choice, if there is one. In shards, two narrow tiles of one face each can pass for one of 32."""
    name, asked = "output_tile", request.output_tile
    if request.destination is not None:
        name, asked = "the tile of optional_output_tensor", request.destination.tile
    if asked is None or asked == made:
        return made
    height = made.tile_shape[0]
    joins = request.destination is None and memory.is_sharded() and height <= _HALF
    if asked.tile_shape != made.tile_shape and not (joins and asked.tile_shape == (height, TILE_SIZE)):
        raise Refusal(f"{name} is {asked}, but the operands' tiles make {made}; use that")
    if asked.transpose_of_faces:
        raise NotImplementedError(f"{name} is {asked}, and a transposed result is not implemented; use {made}")
    return asked


def check_tiles(request: Request, problem: Problem, blocking: Blocking, bias: TensorSpec | None) -> None:
    """What each kernel takes. `bias` is one that it fuses."""
    (height, width), a, b = problem.tile.tile_shape, request.a.tile, request.b.tile
    tiles = f"input_tensor_a has {a} and input_tensor_b has {b}"
    if blocking.full_tiles_only and problem.tile != FULL_TILE:
        raise Refusal(f"{tiles}, but the plain kernel takes only {FULL_TILE}; pass a program_config")
    turned = (request.transpose_a and a != FULL_TILE) or (request.transpose_b and b != FULL_TILE)
    if (blocking.transposes_first and turned) or (blocking.full_tiles_only and b.transpose_of_faces):
        raise NotImplementedError(f"{tiles}, which this kernel cannot transpose; pass a 1D or 2D program_config")
    if height < _HALF and request.b.dtype not in blocking.short_tiles_with:
        raise Refusal(f"{tiles}, but for {request.b.dtype} this config needs A's to be 16 or 32 high; make them so")
    if blocking.per_core[1] * width % problem.output_tile.tile_shape[1]:
        raise Refusal(
            f"per_core_N is {blocking.per_core[1]}, but output_tile {problem.output_tile} joins the tiles in pairs; "
            "make it even"
        )
    if bias is None:
        return
    if bias.tile.tile_shape != (height, width):
        raise Refusal(f"bias has {bias.tile}, but the operands' tiles make {problem.tile}; give it that")
    if (height, width) == (TILE_SIZE, _HALF):
        raise Refusal(f"{tiles}, and no bias is fused with those; make B's 32 wide, or A's 16 high")
    if bias.tile.transpose_of_faces:
        raise NotImplementedError(f"bias has {bias.tile}, which is not implemented; leave out transpose_tile")


def check_later_ops(product: TensorSpec, bias: TensorSpec | None, has_activation: bool) -> None:
    """A bias that is not fused, and such an activation, are ops of their own."""
    if bias is not None and (product.tile != FULL_TILE or bias.tile != FULL_TILE):
        raise NotImplementedError(
            f"the product has {product.tile} and bias has {bias.tile}, and this call adds them as an op of its own, "
            f"which is implemented only for {FULL_TILE}; pass a 1D or 2D program_config, and a bias of one row"
        )
    if has_activation and product.tile != FULL_TILE:
        raise NotImplementedError(
            f"activation is not implemented for a product of {product.tile}; set the program_config's fused_activation"
        )
