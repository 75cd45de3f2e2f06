"""The file as a whole. docs/reference/file-formats.md specifies it."""

from __future__ import annotations

import os
import struct
from typing import BinaryIO

import numpy as np
import xxhash

from meshtwin.backends.formats import as_torch
from meshtwin.backends.protocol import NONE
from meshtwin.runtime import tensor_file
from meshtwin.runtime.files import replacing
from meshtwin.runtime.padding import ZEROS
from meshtwin.runtime.results import geometry
from meshtwin.runtime.tensor_file import Contents
from meshtwin.runtime.tensorbin.header import Header, alignment_of, parsed, serialised
from meshtwin.runtime.tensorbin.pages import Pages
from meshtwin.spec import MeshShape

SEAL_VERSION = 1
_SEAL = struct.Struct("<8sII")  # after the parts, where TTNN does not look: a mark, a version, flags; then a checksum
_MARK, _CHECKSUM_BYTES, _PADDING_IS_UNKNOWN = b"meshtwin", 16, 1
_ALIGNMENT = 64  # of the parts, in the file
_MOST_HEADER_BYTES = 2**24
_CHUNK = 2**22


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    spec, padding = contents.spec, contents.padding
    pages = Pages(spec, alignment := alignment_of(spec))
    step = pages.size + -pages.size % _ALIGNMENT
    parts = {device: (contents.slots[device] * step, pages.size) for device in contents.devices}
    header = serialised(Header(spec, alignment, contents.mesh_shape or MeshShape(1, 1), contents.topology, parts))
    header += bytes(-(8 + len(header)) % _ALIGNMENT)
    digest = xxhash.xxh3_128()
    with replacing(path, durable=True) as draft, open(draft, "wb") as file:

        def put(data: bytes | memoryview) -> None:
            file.write(data)
            digest.update(data)

        put(len(header).to_bytes(8, "little") + header)
        for slot in range(len(contents.data) if pages.size else 0):
            below = None if padding is None or padding is ZEROS else as_torch(padding)[slot].cpu().numpy()
            put(bytes((step - pages.size) * bool(slot)))
            put(pages.pack(as_torch(contents.data)[slot].cpu().numpy(), below).data)
        put(_SEAL.pack(_MARK, SEAL_VERSION, _PADDING_IS_UNKNOWN * (padding is None)))
        file.write(digest.digest())


def read(path: str | os.PathLike[str]) -> Contents:
    """A file of TTNN's, or one of any release of ours. The arrays are copies. Anything else is a ValueError."""
    name = repr(os.fspath(path))
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise ValueError(f"{name} is a pipe or a device; copy the tensor to a file")
    with open(path, "rb") as file:
        if (start := file.read(64))[8:9] == b"{":  # safetensors. A FlatBuffer starts with a multiple of 4.
            return tensor_file.read(path)
        if start.startswith(b"version https://git-lfs"):
            raise ValueError(f"{name} is only a pointer of Git LFS; fetch the file with `git lfs pull`")
        try:
            return _contents(file)
        except NotImplementedError as error:
            raise ValueError(f"{name} cannot be read: {error}") from None
        except MemoryError:
            raise ValueError(f"{name} holds a tensor that does not fit in this machine's memory") from None
        except (ValueError, TypeError, LookupError, RuntimeError, OverflowError, struct.error) as error:
            cause = "an offset leads out of its header" if isinstance(error, (struct.error, TypeError)) else error
            raise ValueError(f"{name} is damaged, or is no tensor file ({cause}); write or copy it again") from None


def _contents(file: BinaryIO) -> Contents:
    file.seek(0)
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if not 0 < length <= min(size - 8, _MOST_HEADER_BYTES):
        raise ValueError("it has no whole header")
    header, start = parsed(file.read(length)), 8 + length
    spec, pages, end = header.spec, Pages(header.spec, header.alignment), 0
    ranges = sorted(set(header.parts.values()))
    for offset, count in ranges:
        if count != pages.size or offset < end:
            raise ValueError(f"a part of {count:,} bytes at {offset:,} cannot hold {spec}")
        end = offset + count
    if start + end > size:
        raise ValueError(f"it is cut off after {size:,} of {start + end:,} bytes")
    flags = _unsealed(file, start + end, size)
    data, paddings = np.zeros(geometry(spec).shape(len(ranges)), np.uint8), []
    for slot, (offset, count) in enumerate(ranges if pages.size else ()):
        file.seek(start + offset)
        if len(raw := np.frombuffer(file.read(count), np.uint8)) != count:
            raise ValueError("it shrank while it was read")
        data[slot], below = pages.unpack(raw)
        paddings.append(below)
    padding = np.stack(paddings) if any(each.any() for each in paddings) else ZEROS
    count = header.mesh_shape.mesh_size()
    slots = tuple(ranges.index(header.parts[each]) if each in header.parts else NONE for each in range(count))
    place = header.topology, header.mesh_shape if count > 1 else None, tuple(header.parts), slots
    return Contents(spec, *place, data, None if flags & _PADDING_IS_UNKNOWN else padding)


def _unsealed(file: BinaryIO, end: int, size: int) -> int:
    """The flags of our seal, once its checksum holds. TTNN's own files end with their last part."""
    if end == size:
        return 0
    file.seek(end)
    seal = file.read(_SEAL.size + _CHECKSUM_BYTES + 1)
    if len(seal) < _SEAL.size or not seal.startswith(_MARK):
        raise ValueError("there is more after its last part")
    _, version, flags = _SEAL.unpack_from(seal)
    if version > SEAL_VERSION:
        raise NotImplementedError(f"its seal has version {version}, and this meshtwin reads {SEAL_VERSION}; upgrade")
    digest = xxhash.xxh3_128()
    file.seek(0)
    for at in range(0, end + _SEAL.size, _CHUNK):
        digest.update(file.read(min(_CHUNK, end + _SEAL.size - at)))
    if digest.digest() != seal[_SEAL.size :]:
        raise ValueError("its contents do not match its checksum")
    return flags
