"""One part's bytes in the chip's order, to and from the packed array.

Between the two stands a matrix of *words*, with all of its padding: a value's bits, or for a block float, its sign,
mantissa and exponent.
"""

from __future__ import annotations

import math

import numpy as np

from meshtwin.backends.formats import BLOCK, PANEL, Format, format_of, stored_format
from meshtwin.runtime.padding import ragged_height
from meshtwin.spec import TILE_SIZE, DataType, Layout, TensorSpec

_WORDS = {DataType.BFLOAT16: "<u2", DataType.UINT16: "<u2", DataType.UINT8: "u1", DataType.INT8: "i1"}
_SIGNED = np.dtype([("mantissa", "i1"), ("exponent", "u1")])


class Pages:
    def __init__(self, spec: TensorSpec, alignment: tuple[int, ...]) -> None:
        self._spec, self._bits = spec, format_of(spec.dtype).block_bits
        self._word = _SIGNED if self._bits else np.dtype(_WORDS.get(spec.dtype, "<u4"))
        rank = max(len(spec.shape), len(alignment), 2)
        self._shape, steps = ((1,) * (rank - len(each)) + tuple(each) for each in (spec.shape, alignment))
        if 0 in steps:
            raise ValueError(f"its alignment is {list(alignment)}")
        self.width, self.height = self._shape[-1] + -self._shape[-1] % steps[-1], 1
        self._strides: list[int] = []  # in rows, of each dim but the last
        for size, step in zip(self._shape[-2::-1], steps[-2::-1], strict=True):
            self._strides.insert(0, self.height)
            self.height = self.height * size + -(self.height * size) % step
        self._tile = tuple(spec.tile.tile_shape) if spec.layout is Layout.TILE else None
        if self._tile and (steps[-2] % self._tile[0] or steps[-1] % self._tile[1]):
            raise ValueError(f"its alignment, {list(alignment)}, is not whole tiles")

    @property
    def size(self) -> int:
        """In bytes."""
        if self._tile is None:
            return self.height * self.width * self._word.itemsize
        return self.height * self.width // math.prod(self._tile) * self._spec.tile.get_tile_size(self._spec.dtype)

    def unpack(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One slot of the packed array, and one of the padding rows."""
        words = self._blocks_of(data) if self._bits else data.view(self._word)
        if self._tile is not None:
            sizes, order = self._faces()
            words = words.reshape([sizes[each] for each in order]).transpose(np.argsort(order))
        matrix = words.reshape(self.height, self.width)
        own, padding = self._rows()
        return self._packed(matrix[own]), self._packed(matrix[padding])

    def pack(self, slot: np.ndarray, padding: np.ndarray | None) -> np.ndarray:
        matrix = np.zeros(
            (self.height, self.width), self._word if stored_format(self._spec).block_bits or not self._bits else "<u2"
        )
        for rows, packed in zip(self._rows(), (slot, padding), strict=True):
            if packed is not None:
                words = self._words(packed)[:, : self.width]
                matrix[rows, : words.shape[1]] = words
        if self._tile is not None:
            sizes, order = self._faces()
            matrix = matrix.reshape(sizes).transpose(order)
        flat = np.ascontiguousarray(matrix).reshape(-1)
        return self._bytes_of(flat) if self._bits else flat.view("u1")

    def _rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the tensor's own rows lie, and the padding rows that a store keeps."""
        if 0 in self._shape:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        starts, height = np.zeros(1, np.int64), self._shape[-2]
        for size, stride in zip(self._shape[:-2], self._strides, strict=False):
            starts = (starts[:, None] + stride * np.arange(size)).reshape(-1)
        below = np.arange(height, height + -ragged_height(self._spec) % TILE_SIZE)
        return (starts[:, None] + np.arange(height)).reshape(-1), (starts[:, None] + below).reshape(-1)

    def _faces(self) -> tuple[list[int], list[int]]:
        """The matrix's dims as tiles, faces and values, down and then across; and their order in the file."""
        (rows, columns), (face_rows, face_columns) = self._spec.tile.tile_shape, self._spec.tile.face_shape
        down, across = (
            (self.height // rows, rows // face_rows, face_rows),
            (self.width // columns, columns // face_columns, face_columns),
        )
        return [*down, *across], [0, 3, 4, 1, 5, 2] if self._spec.tile.transpose_of_faces else [0, 3, 1, 4, 2, 5]

    def _blocks_of(self, data: np.ndarray) -> np.ndarray:
        """A tile has its exponents first, and then a sign and a magnitude for each value."""
        count = math.prod(self._spec.tile.tile_shape)
        tiles = data.reshape(-1, self._spec.tile.get_tile_size(self._spec.dtype))
        codes = tiles[:, tiles.shape[1] - count * (self._bits + 1) // 8 :]
        if self._bits == 3:
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(tiles), count)
        sizes = (codes & (1 << self._bits) - 1).view("i1")
        words = np.empty(codes.shape, _SIGNED)
        words["mantissa"] = np.where(codes >> self._bits, -sizes, sizes)
        words["exponent"] = tiles[:, : count // BLOCK].repeat(BLOCK, 1)
        return words

    def _bytes_of(self, words: np.ndarray) -> np.ndarray:
        count = math.prod(self._spec.tile.tile_shape)
        words = (words if words.dtype == _SIGNED else self._shared(words)).reshape(-1, count)
        codes = np.abs(words["mantissa"]).view("u1") | (words["mantissa"] < 0).view("u1") << self._bits
        if self._bits == 3:
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        tiles = np.zeros((len(words), self._spec.tile.get_tile_size(self._spec.dtype)), "u1")
        tiles[:, : count // BLOCK], tiles[:, tiles.shape[1] - codes.shape[1] :] = words["exponent"][:, ::BLOCK], codes
        return tiles.reshape(-1)

    def _shared(self, halves: np.ndarray) -> np.ndarray:
        """Blocks of bfloat16 that were block floats, as those of a transposed tile are stored."""
        blocks = halves.reshape(-1, BLOCK).astype(np.int32)
        exponents = blocks >> 7 & 255
        shared = exponents.max(1, keepdims=True)
        sizes = np.where(exponents, blocks & 127 | 128, 0) >> np.minimum(8 - self._bits + shared - exponents, 8)
        words = np.empty(blocks.shape, _SIGNED)
        words["mantissa"], words["exponent"] = np.where(blocks >> 15, -sizes, sizes), shared
        return words

    def _packed(self, rows: np.ndarray) -> np.ndarray:
        format, panels = stored_format(self._spec), -(-self._shape[-1] // PANEL)
        if self._bits and not format.block_bits:
            with np.errstate(over="ignore"):
                scale = rows["exponent"].astype(np.int32) - 126 - self._bits
                rows = (np.ldexp(rows["mantissa"].astype("<f4"), scale).view("<u4") >> 16).astype("<u2")
        words: np.ndarray = np.zeros((len(rows), panels * PANEL), "<i4" if format.is_32_bit else rows.dtype)
        kept = min(self.width if self._tile else self._shape[-1], words.shape[1])
        words[:, :kept] = rows[:, :kept].view("<i4") if rows.dtype == "<u4" else rows[:, :kept]
        words = words.reshape(len(rows), panels, PANEL).swapaxes(0, 1)
        if not format.block_bits:
            return np.ascontiguousarray(words).view("u1")
        codes = words["mantissa"].astype("u1")
        is_used = codes.reshape(panels, len(rows), 2, BLOCK).any(-1)  # a block of zeros is all zero bytes
        if format is Format.BF4:
            codes = codes[..., :BLOCK] & 15 | codes[..., BLOCK:] << 4
        return np.concatenate([codes, words["exponent"][..., ::BLOCK] * is_used], -1)

    def _words(self, packed: np.ndarray) -> np.ndarray:
        format, (panels, rows, _) = stored_format(self._spec), packed.shape
        if not format.block_bits:
            words = np.ascontiguousarray(packed).view("<u4" if format.is_32_bit else "<u2")
        else:
            codes = packed[..., :-2].view("i1")
            words = np.empty((panels, rows, PANEL), _SIGNED)
            words["mantissa"] = np.concatenate([codes << 4 >> 4, codes >> 4], -1) if format is Format.BF4 else codes
            words["exponent"] = packed[..., -2:].repeat(BLOCK, -1)
        return words.swapaxes(0, 1).reshape(rows, panels * PANEL)
