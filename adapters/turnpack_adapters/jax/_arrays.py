"""Batches as JAX arrays, on one device or across hosts."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike
from numpy.typing import NDArray

from turnpack import Batch, Batches
from turnpack.layout import EXTRA_MARK, MEDIA_SIZES, joined_keys, pad_media, require_honoured

_checked_shardings: set[NamedSharding] = set()


def to_jax(
    batch: Batch, sharding: Sharding | None = None, *, image_shapes: Mapping[str, jax.ShapeDtypeStruct] | None = None
) -> dict[str, jax.Array]:
    """The Batch as JAX arrays under the same keys, already shifted.

    Args:
        batch: The rows that this host's devices hold, in order. On one host that is all of them; on several,
            take it from `host_batches`.
        sharding: Of the `[rows, width]` arrays. The arrays of media have no row axis, and are replicated.
        image_shapes: A fixed shape and dtype for each of the processor's arrays, of audio and video too. They are
            padded with zeros, or made of zeros in a batch without media, so that one trace serves a whole run.
            On several hosts, media need this, and the shapes are those of the whole step.

    >>> from turnpack import Example, collate
    >>> to_jax(collate([[Example([5, 6, 7], [0, 1, 1])]]))["targets"]
    Array([[6, 7, 0]], dtype=int32)
    """
    if isinstance(sharding, NamedSharding) and sharding not in _checked_shardings:
        _require_hosts_agree(batch, sharding)
        _checked_shardings.add(sharding)
    shapes = {name: (like.shape, like.dtype) for name, like in (image_shapes or {}).items()}
    if isinstance(sharding, NamedSharding) and not _holds_all_rows(sharding) and (shapes or joined_keys(batch)):
        return _with_media_of_all_hosts(batch, shapes, sharding)
    if shapes:
        batch = pad_media(batch, shapes)
    # On a CPU, JAX may keep an array's own memory, and Grain's workers hand theirs over in shared blocks.
    batch = {name: np.array(array) for name, array in batch.items()}
    if not isinstance(sharding, NamedSharding):
        return jax.device_put(batch, sharding)

    replicated = dict.fromkeys(joined_keys(batch), _replicated(sharding))
    return {name: _global(array, replicated.get(name) or _layout(name, sharding)) for name, array in batch.items()}


def host_batches(batches: Batches, sharding: NamedSharding) -> Batches:
    """The same run, building only the rows that this host's devices hold under `sharding`.

    Args:
        batches: The whole run, made with the default `rank` and `world_size`.
        sharding: What `to_jax` will be given.
    """
    own, parts = row_parts(sharding)
    options, rows = batches.options, len(batches.indices(0))
    if not is_whole_run(batches):
        raise ValueError("host_batches chooses this host's rows itself. Give it batches without rank and world_size.")
    if rows % parts:
        raise ValueError(f"A step has {rows} rows, but the sharding cuts them into {parts}. Change global_batch_size.")
    if options.width is None and len(own) < parts:
        raise ValueError(
            "Hosts must agree on the width. Use packing='balanced' or 'offline', or 'none' without pad_to_longest."
        )
    each = rows // parts
    return batches.only_rows(part * each + row for part in own for row in range(each))


def to_maxtext(batch: Batch, sharding: Sharding | None = None) -> dict[str, jax.Array]:
    """MaxText's six int32 arrays, already shifted.

    They have no place for groups, extras, shared prefixes, media or weights other than 0 and 1, so those are refused.
    """
    require_honoured(batch, "MaxText")
    arrays = {
        "inputs": batch["tokens"],
        "inputs_position": batch["position_ids"],
        "inputs_segmentation": batch["segment_ids"],
        "targets": batch["targets"],
        "targets_position": batch["position_ids"],
        "targets_segmentation": batch["segment_ids"] * (batch["loss_weights"] != 0),
    }
    return to_jax(arrays, sharding)


def is_whole_run(batches: Batches) -> bool:
    """Whether its steps have the rows of all ranks and hosts."""
    return len(batches.indices(0)) * batches.options.samples_per_row == batches.options.global_batch_size


def in_whole_rows(*given: ArrayLike) -> list[jax.Array]:
    """Arrays of `[rows, width, ...]`, with their rows cut alike and their slots uncut.

    The compiler sees to that itself, except along explicit axes, which are part of an array's type.
    """
    arrays = [jnp.asarray(array) for array in given]
    layouts = [jax.typeof(array).sharding for array in arrays]
    if not (cut := [layout for layout in layouts if any(layout.spec[:2])]):
        return arrays
    wanted = [cut[0].update(spec=PartitionSpec(cut[0].spec[0], None, *layout.spec[2:])) for layout in layouts]
    return list(jax.sharding.reshard(arrays, wanted))


def _require_hosts_agree(batch: Batch, sharding: NamedSharding) -> None:
    """JAX trusts hosts that hold the same rows to give the same values. Checking that makes all of them wait."""
    own, parts = row_parts(sharding)
    held: Mapping[Any, Any] = _by_rows(sharding).devices_indices_map((parts,))
    holders = {(index[0].start, device.process_index) for device, index in held.items()}
    rows = batch["tokens"] if "tokens" in batch else next(iter(batch.values()))
    if len(holders) == parts or len(rows) % len(own):  # `_global` refuses the second
        return
    checksums = dict(zip(own, (zlib.crc32(part.tobytes()) for part in np.split(rows, len(own))), strict=True))
    part_of = [held[device][0].start or 0 for device in sharding.mesh.devices.flat]
    by_device = sharding.update(spec=PartitionSpec(sharding.mesh.axis_names))

    def shard(index: Any) -> NDArray[np.uint32]:
        return np.array([checksums[part_of[index[0].start]]], np.uint32)

    spread = jax.make_array_from_callback((len(part_of),), by_device, shard)
    if len(set(zip(part_of, _on_all_hosts(spread).tolist(), strict=True))) > parts:
        raise ValueError(
            "Under this sharding several hosts hold the same rows, but they gave to_jax different ones. Make the "
            "batches without rank and world_size, with one seed, and take them from host_batches(batches, sharding)."
        )


def _on_all_hosts(array: jax.Array) -> NDArray[Any]:
    sharding: Any = array.sharding
    return np.asarray(jax.jit(jnp.copy, out_shardings=_replicated(sharding))(array))


def _with_media_of_all_hosts(
    batch: Batch, shapes: Mapping[str, tuple[tuple[int, ...], Any]], sharding: NamedSharding
) -> dict[str, jax.Array]:
    """What one host would make of the whole step. Each puts its own media in their places, and they are added up."""
    if not shapes:
        raise ValueError(
            "This host holds only some rows and so only some images or clips. Give every host image_shapes=, with a "
            "fixed shape for each of the processor's arrays in a whole step."
        )
    own, parts = row_parts(sharding)
    per_token = {name: (batch["tokens"].shape, np.int32) for name in shapes if name.endswith("token_type_ids")}
    names = sorted(shapes.keys() - per_token.keys())

    def of_all_hosts(sizes: NDArray[Any]) -> NDArray[Any]:
        return _on_all_hosts(_global(sizes, _by_rows(sharding)))

    try:
        batch = pad_media(batch, {**shapes, **per_token})
    except ValueError:
        of_all_hosts(np.full((len(batch["tokens"]), len(names)), -1, np.int32))  # or the others would wait for ever
        raise
    sizes = of_all_hosts(batch[MEDIA_SIZES])
    if sizes.min() < 0:
        raise ValueError("The media of another host do not fit into image_shapes. Its error says which.")
    arrays = {name: _global(np.array(batch[name]), _layout(name, sharding)) for name in batch if name not in names}
    for name, counts in zip(names, sizes.reshape(parts, -1, len(names)).sum(axis=1).T, strict=True):
        if counts.sum() > len(batch[name]):
            raise ValueError(
                f"The step has {counts.sum()} entries of {name}, which do not fit into {batch[name].shape}. Give a "
                "larger shape, or lower max_segments."
            )
        blocks = np.zeros((len(own), *batch[name].shape), batch[name].dtype)
        for block, part, entries in zip(blocks, own, np.split(batch[name], np.cumsum(counts[own])), strict=False):
            block[counts[:part].sum() :][: len(entries)] = entries
        arrays[name] = jax.jit(_added, out_shardings=_replicated(sharding))(_global(blocks, _by_rows(sharding)))
    return arrays


def _added(blocks: jax.Array) -> jax.Array:
    return blocks.any(axis=0) if blocks.dtype == bool else blocks.sum(axis=0, dtype=blocks.dtype)


def _holds_all_rows(sharding: NamedSharding) -> bool:
    own, parts = row_parts(sharding)
    return len(own) == parts


def _layout(name: str, sharding: NamedSharding) -> NamedSharding:
    """For an array with a row axis. Some have no axis of slots."""
    return _by_rows(sharding) if name == MEDIA_SIZES or name.startswith(EXTRA_MARK) else sharding


def _replicated(sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=PartitionSpec())


def _by_rows(sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=PartitionSpec(*sharding.spec[:1]))


def row_parts(sharding: NamedSharding) -> tuple[list[int], int]:
    """Which of the equal parts of the row axis this host holds, and how many parts there are."""
    by_rows, devices = _by_rows(sharding), math.prod(sharding.mesh.axis_sizes)
    parts = devices // by_rows.shard_shape((devices,))[0]
    held = by_rows.addressable_devices_indices_map((parts,)).values()
    return sorted({index[0].start or 0 for index in held if index}), parts


def _global(array: NDArray[Any], sharding: NamedSharding) -> jax.Array:
    own, parts = row_parts(sharding)
    if len(array) % len(own):
        raise ValueError(
            f"The batch has {len(array)} rows, but this host's devices cut them into {len(own)}. "
            "Change global_batch_size."
        )
    each = len(array) // len(own)

    def shard(index: Any) -> NDArray[Any]:
        start = own.index((index[0].start or 0) // each) * each
        return array[(slice(start, start + each), *index[1:])]

    return jax.make_array_from_callback((each * parts, *array.shape[1:]), sharding, shard)
