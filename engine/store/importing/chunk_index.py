"""Find the rows of an HDF5 dataset in which every row is a chunk of its own, as TRIDENT and CLAM write them.

HDF5 reads such chunks more slowly than a disk can write them, and even listing them through h5py takes a large
part of that time. So the dataset's index is read here, a node at a time. Only the layout that h5py
writes by default is understood: version 1 of the object header and of the B-tree.
"""

import os
import struct

import h5py
import numpy as np

LAYOUT_MESSAGE = 0x08
CONTINUATION_MESSAGE = 0x10
CHUNKED_MATRIX = bytes([3, 2, 3])  # version 3 of the layout message, chunked, two dimensions and the element's
NODE_HEADER_BYTES = 24
MAX_HEADER_BLOCKS = 64
MAX_HEADER_BYTES = 1 << 20
# In a leaf, `address` is that of a chunk. In any other node it is that of the node below.
ENTRY = np.dtype([("bytes", "<u4"), ("filters", "<u4"), ("row", "<u8"), ("rest", "<u8", 2), ("address", "<i8")])


def row_chunk_offsets(dataset: h5py.Dataset) -> np.ndarray | None:
    """(N,): where each row's chunk starts in the file. None if the index is not just as expected."""
    if dataset.file.id.get_create_plist().get_sizes() != (8, 8):
        return None
    descriptor = dataset.file.id.get_vfd_handle()
    count, width = dataset.shape
    try:
        root = _index_address(descriptor, h5py.h5o.get_info(dataset.id).addr)
        chunks = None if root is None else _leaf_entries(descriptor, root, count)
    except (struct.error, OverflowError):
        return None
    if chunks is None or not np.array_equal(chunks["row"], np.arange(count)):
        return None
    return chunks["address"].copy() if (chunks["bytes"] == width * dataset.dtype.itemsize).all() else None


def _index_address(descriptor: int, header: int) -> int | None:
    """The root of the B-tree, from the layout message in the dataset's header."""
    version, size = struct.unpack("<B7xI", os.pread(descriptor, 12, header))
    blocks = [(header + 16, size)] if version == 1 else []
    for _ in range(MAX_HEADER_BLOCKS):
        if not blocks:
            break
        address, size = blocks.pop()
        messages = os.pread(descriptor, min(size, MAX_HEADER_BYTES), address)
        position = 0
        while position + 8 <= len(messages):
            kind, length = struct.unpack_from("<HH", messages, position)
            content = messages[position + 8 : position + 8 + length]
            if kind == LAYOUT_MESSAGE:
                return struct.unpack_from("<q", content, 3)[0] if content.startswith(CHUNKED_MATRIX) else None
            if kind == CONTINUATION_MESSAGE:
                blocks.append(struct.unpack_from("<qq", content))
            position += 8 + length
    return None


def _leaf_entries(descriptor: int, root: int, count: int) -> np.ndarray | None:
    """The entries of all leaves in order, found level by level. No level of a sound tree has over `count` entries."""
    addresses = [root]
    top_level = struct.unpack("<5xB", os.pread(descriptor, 6, root))[0]
    for level in range(top_level, -1, -1):
        found = bytearray()
        for address in addresses:
            signature, own_level, used = struct.unpack("<5sBH", os.pread(descriptor, 8, address))
            found += os.pread(descriptor, used * ENTRY.itemsize, address + NODE_HEADER_BYTES)
            if signature != b"TREE\1" or own_level != level or len(found) > count * ENTRY.itemsize:
                return None
        entries = np.frombuffer(found, ENTRY, len(found) // ENTRY.itemsize)
        if level:
            addresses = entries["address"].tolist()
    return entries
