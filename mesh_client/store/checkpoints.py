"""Reads and writes the files of `torch.distributed.checkpoint`. It runs on keepers' threads.

What a store adds to that format is one attribute of the metadata, which torch ignores.
"""

import contextlib
import hashlib
import io
import math
import os
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch

from mesh_client.store import slabs, states
from mesh_client.store.manifests import Chunk, Entry, Manifest, Values, pack_values
from mesh_client.store.plans import Contents, whole

_SUFFIX = ".distcp"
_METADATA = ".metadata"
_ATTRIBUTE = "actormesh"
_FORMAT = 1

Written = list[tuple[str, states.Ints | None, states.Ints, str, int, int]]
"""For each chunk or value: its name, offset and shape, and its file, position and length."""


def prepare(path: str, staging: str) -> None:
    """Refuse a `path` that holds something else than a checkpoint, and make the staging folder."""
    if os.path.lexists(path):
        names = os.listdir(path)
        if _METADATA not in names and not all(name.endswith(_SUFFIX) for name in names):
            raise FileExistsError(f"{path} is neither empty nor a checkpoint")
    os.makedirs(staging)


def write_share(manifests: list[bytes], parts: dict[int, slabs.Mapping], file: str) -> Written:
    """Write what a checkpoint takes from these ranks' parts. Each element is written once."""
    if not os.path.isdir(os.path.dirname(file)):
        raise _not_shared(file)
    contents, written = Contents(manifests), []
    values = {
        rank: Values(part.bytes[contents.manifests[rank].values_start :])
        for rank, part in parts.items()
    }
    with open(file, "wb") as stream:

        def write(name: str, offset: Any, shape: states.Ints, value: object) -> None:
            start = stream.tell()
            torch.save(value, stream)
            written.append((name, offset, shape, Path(file).name, start, stream.tell() - start))

        for name in contents.entries:
            rank, entry = contents.first(name)
            shape = entry.full_shape
            if entry.dtype is None:
                if rank in parts:
                    write(name, None, (), values[rank].get(name))
                continue
            if not math.prod(shape) and rank in parts:
                write(name, (0,) * len(shape), shape, torch.empty(shape, dtype=entry.dtype))
            for read in contents.reads(name, shape, whole(shape)):
                if read.rank in parts:
                    view = parts[read.rank].view(read.dtype, read.start, read.shape, read.strides)
                    write(name, read.offset, read.shape, view.clone())  # Or all the slab is saved.
        stream.flush()
        os.fsync(stream.fileno())
    return written


def finish(path: str, staging: str, manifests: list[bytes], written: Written, number: int) -> None:
    """Write the metadata, and put the checkpoint at `path` in one step.

    A directory cannot take the place of a full one. So over an earlier checkpoint the new files,
    whose names are unique, are moved in first, and the one step is the replacement of the metadata.
    """
    files = {file for _, _, _, file, _, _ in written}
    for file in files:
        if not Path(staging, file).exists():
            raise _not_shared(path)
    with open(Path(staging, _METADATA), "wb") as stream:
        pickle.dump(_metadata(Contents(manifests), written, number), stream)
        stream.flush()
        os.fsync(stream.fileno())
    _sync_directory(staging)
    if not os.path.exists(path):
        os.rename(staging, path)
        _sync_directory(os.path.dirname(path))
        return
    for name in [*files, _METADATA]:
        os.replace(Path(staging, name), Path(path, name))
        _sync_directory(path)
    for old in Path(path).glob(f"*{_SUFFIX}"):
        if old.name not in files:
            old.unlink(missing_ok=True)


def discard(staging: str) -> None:
    """Remove what is left of a staging folder."""
    shutil.rmtree(staging, ignore_errors=True)


def _metadata(contents: Contents, written: Written, number: int) -> Any:
    from torch.distributed.checkpoint import filesystem, metadata

    described: dict[str, Any] = {}
    paths, integer_keys, storage = {}, {}, {}
    for name in contents.entries:
        path, dtype, shape, _ = contents.first(name)[1]
        properties = metadata.TensorProperties(dtype or torch.uint8)
        tensor = metadata.TensorStorageMetadata(properties, torch.Size(shape), [])
        described[name] = tensor if dtype else metadata.BytesStorageMetadata()
        paths[name] = tuple(int(key) if type(key) is states.Index else str(key) for key in path)
        if positions := [at for at, key in enumerate(path) if type(key) is int]:
            integer_keys[name] = positions
    for name, offset, shape, *where in written:
        storage[metadata.MetadataIndex(name, offset)] = filesystem._StorageInfo(*where)  # type: ignore[arg-type]  # noqa: SLF001 (the format names it)
        if offset is not None:
            chunk = metadata.ChunkStorageMetadata(torch.Size(offset), torch.Size(shape))
            described[name].chunks.append(chunk)
    result = metadata.Metadata(described, paths, storage, version=filesystem.CURRENT_DCP_VERSION)
    setattr(result, _ATTRIBUTE, {"format": _FORMAT, "version": number, "int_keys": integer_keys})
    return result


def identify(path: str) -> tuple[bytes, int]:
    """Return what tells a checkpoint from any other at that path, and the number of its version."""
    _, extras = _read_metadata(path)
    with open(Path(path, _METADATA), "rb") as file:
        return hashlib.file_digest(file, "sha256").digest(), extras["version"]


def _read_metadata(path: str) -> tuple[Any, dict[str, Any]]:
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    if not Path(path, _METADATA).is_file():
        raise FileNotFoundError(f"{path} is no checkpoint: it has no {_METADATA}")
    try:
        metadata = FileSystemReader(path).read_metadata()
    except (pickle.UnpicklingError, EOFError, AttributeError) as error:
        raise ValueError(f"the {_METADATA} of {path} is damaged: {error}") from None
    extras = getattr(metadata, _ATTRIBUTE, {"format": _FORMAT, "version": 0, "int_keys": {}})
    if extras["format"] != _FORMAT:
        raise ValueError(f"{path} was saved by a later release, in the format {extras['format']}")
    return metadata, extras


class Share:
    """One of `ranks` equal shares of a checkpoint, laid out as a part. The first has the values."""

    def __init__(self, path: str, rank: int, ranks: int) -> None:
        self.manifest = Manifest()
        self.manifest.omits_empty_dicts = True
        self._path = path
        self._metadata, extras = _read_metadata(path)
        loads, values = [0] * ranks, {}
        for name, stored in self._metadata.state_dict_metadata.items():
            keys = self._keys(name, extras["int_keys"].get(name, ()))
            if not hasattr(stored, "chunks"):
                if rank == 0:
                    self.manifest.entries[name], values[name] = Entry(keys), self._load(name, None)
                continue
            dtype, chunks = stored.properties.dtype, []
            for chunk in filter(lambda chunk: chunk.sizes.numel(), stored.chunks):
                owner, shape = loads.index(min(loads)), tuple(chunk.sizes)
                loads[owner] += math.prod(shape) * dtype.itemsize
                if owner == rank:
                    start = self.manifest.reserve(dtype, shape)
                    chunks.append(Chunk(tuple(chunk.offsets), shape, start))
            self.manifest.entries[name] = Entry(keys, dtype, tuple(stored.size), tuple(chunks))
        self._values = pack_values(values)
        self.size = self.manifest.values_start + len(self._values)

    def read_into(self, mapping: slabs.Mapping) -> None:
        """Read its chunks from their files."""
        mapping.bytes[self.manifest.values_start : self.size] = self._values
        for name, entry in self.manifest.entries.items():
            for offset, shape, start in entry.chunks:
                tensor = self._load(name, offset)
                mapping.view(entry.dtype or tensor.dtype, start, shape).copy_(tensor.detach())

    def _keys(self, name: str, integers: list[int]) -> states.Path:
        """torch keeps a list's indices as integers, and makes strings of all the keys of dicts."""
        path = (self._metadata.planner_data or {}).get(name, (name,))
        return tuple(
            int(key) if at in integers else states.Index(key) if isinstance(key, int) else key
            for at, key in enumerate(path)
        )

    def _load(self, name: str, offset: states.Ints | None) -> Any:
        from torch.distributed.checkpoint.metadata import MetadataIndex

        where = self._metadata.storage_data[MetadataIndex(name, offset)]
        file = Path(self._path, where.relative_path)
        if getattr(where, "transform_descriptors", None):
            raise ValueError(f"{file} is compressed or encrypted, which the store cannot read")
        with open(file, "rb") as stream:
            stream.seek(where.offset)
            data = io.BytesIO(stream.read(where.length))
        try:
            return torch.load(data, map_location="cpu", weights_only=offset is not None)
        except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
            raise ValueError(f"{name!r} in {file} is damaged: {error}") from None


def _not_shared(path: str) -> OSError:
    return OSError(f"{path} must be on a file system that the store's hosts share")


def _sync_directory(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems refuse.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
