"""Attention over packs and trees: the dense masks that define it, and `attention`, which needs none."""

import concurrent.futures
import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from turnpack.layout import has_trees, require_trees
from turnpack.options import require_choice, require_count
from turnpack_adapters.jax._arrays import in_whole_rows
from turnpack_adapters.jax._kernels import Slots, blockwise, cudnn, splash

Implementation: TypeAlias = Literal["blockwise", "splash", "cudnn"]
Kernel: TypeAlias = Callable[..., jax.Array]

_KERNELS: Mapping[str, Kernel] = {"blockwise": blockwise, "splash": splash, "cudnn": cudnn}


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    batch: Mapping[str, jax.Array],
    *,
    window: int | None = None,
    scale: float | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`jax.nn.dot_product_attention` in which each example is alone, in memory that grows only with the width.

    The output on padding is finite, and has no meaning.

    Args:
        query: `[rows, width, heads, size]`. For one row, as under `vmap`, all arrays may leave the first axis out.
        key: `[rows, width, key heads, size]`. The heads are a multiple of the key heads.
        value: As `key`.
        batch: What `to_jax` gives, with or without shared prefixes.
        window: For a sliding layer, how many positions a query sees, counting its own.
        scale: The factor on the scores; by default one over the root of `size`.
        implementation: By default `"splash"` on a TPU and `"cudnn"` for flat packs on a GPU, if it gives the right
            result in a small trial on that device, and else `"blockwise"`. Off a TPU, `"splash"` is interpreted.

    >>> value = jnp.array([1.0, 3.0, 8.0]).reshape(1, 3, 1, 1)
    >>> attention(0 * value, value, value, {"segment_ids": jnp.array([[1, 1, 2]])}).ravel().tolist()
    [1.0, 2.0, 8.0]
    """
    require_choice("implementation", implementation, (None, *_KERNELS))
    if window is not None:
        require_count("window", window)
    if query.ndim == 3:
        row = jax.tree.map(lambda array: array[None], (query, key, value, batch))
        return attention(*row, window=window, scale=scale, implementation=implementation)[0]
    slots = _slots(batch)
    _require_shapes(query, key, value, slots)
    window = None if window is None or window >= query.shape[1] else int(window)
    if implementation == "cudnn" and has_trees(batch):
        raise ValueError("cuDNN cannot take shared prefixes. Leave implementation out.")
    if implementation is None:
        fastest = {"tpu": "splash", "gpu": None if has_trees(batch) else "cudnn"}.get(jax.default_backend())
        sizes = query.shape[2] // key.shape[2], query.shape[3], value.shape[3]
        name = fastest if fastest and _is_exact(fastest, query.dtype, *sizes, window is not None) else "blockwise"
    else:
        name = implementation
    query = jnp.asarray(query)
    query = (query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)).astype(query.dtype)
    return _on_each_device(query, key, value, slots, _KERNELS[name], window)


def attention_mask(segment_ids: jax.Array) -> jax.Array:
    """bool `[rows, 1, width, width]`: true where a query may see a key, which is earlier in its own example.

    Padding sees padding, so no softmax is over nothing.

    >>> attention_mask(jnp.array([[1, 1, 2]]))[0, 0].astype(int).tolist()
    [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    """
    return jnp.tril(segment_ids[..., None, :, None] == segment_ids[..., None, None, :])


def tree_mask(batch: Mapping[str, jax.Array], *, window: int | None = None) -> jax.Array:
    """bool `[rows, 1, width, width]` for a batch with shared prefixes: true where a query may see a key.

    Its shape does not depend on the trees, so one compilation serves a whole run. Every query sees itself.

    Args:
        batch: What `to_jax` gives for a Batch with shared prefixes.
        window: For a sliding layer, how many tokens a query sees, counting itself.

    >>> tree = {"position_ids": jnp.array([[0, 1, 1]]), "subtree_end": jnp.array([[3, 2, 3]])}
    >>> tree_mask(tree)[0, 0].astype(int).tolist()
    [[1, 0, 0], [1, 1, 0], [1, 0, 1]]
    """
    require_trees(batch)
    ends, positions = batch["subtree_end"], batch["position_ids"]
    seen = jnp.tril(jnp.arange(ends.shape[-1])[:, None] < ends[..., None, None, :])
    if window is None:
        return seen
    require_count("window", window)
    return seen & (positions[..., None, :, None] - window < positions[..., None, None, :])


def _slots(batch: Mapping[str, jax.Array]) -> Slots:
    if not isinstance(batch, Mapping) or not (has_trees(batch) or "segment_ids" in batch):
        raise ValueError("attention needs the whole batch, with its 'segment_ids' or 'subtree_end', and not a mask.")
    if has_trees(batch):
        return Slots(*in_whole_rows(batch["subtree_end"], batch["position_ids"], batch["example_ids"]))
    return Slots.of_segments(*in_whole_rows(batch["segment_ids"]))


def _require_shapes(query: jax.Array, key: jax.Array, value: jax.Array, slots: Slots) -> None:
    shapes = query.shape, key.shape, value.shape
    fit = all(len(shape) == 4 and shape[:2] == slots.owners.shape for shape in shapes)
    if not fit or key.shape[2] != value.shape[2] or query.shape[2] % key.shape[2] or query.shape[3] != key.shape[3]:
        raise ValueError(
            f"The batch has {slots.owners.shape} rows and slots, but query, key and value have the shapes {shapes}. "
            "Give each as [rows, width, heads, size], with the query's heads a multiple of the key's."
        )


@functools.partial(jax.jit, static_argnums=(4, 5))
def _on_each_device(
    query: jax.Array, key: jax.Array, value: jax.Array, slots: Slots, kernel: Kernel, window: int | None
) -> jax.Array:
    """Under a mesh, each device takes whole rows and heads. So it skips its own blocks, and a kernel needs no more."""
    attend = functools.partial(kernel, window=window)
    meshes = (jax.typeof(array).sharding.mesh for array in (query, slots.owners))
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or not (free := [name for name in mesh.axis_names if name not in mesh.manual_axes]):
        return attend(query, key, value, slots)
    by_rows, by_heads = _spread(mesh, free, query.shape[0], key.shape[2])
    spec = PartitionSpec(by_rows, None, by_heads)
    specs = spec, spec, spec, PartitionSpec(by_rows)
    inputs = [_resharded(own, mesh, wanted) for own, wanted in zip((query, key, value, slots), specs, strict=True)]
    sharded = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=spec, axis_names=set(free), check_vma=False)
    return _resharded(sharded(*inputs), mesh, jax.typeof(query).sharding.spec)


def _spread(mesh: Any, names: list[str], *sizes: int) -> list[tuple[str, ...]]:
    """For each of the sizes, the axes of the mesh that cut it. An axis goes to the first that it can still divide."""
    taken: list[tuple[str, ...]] = []
    for size in sizes:
        own: tuple[str, ...] = ()
        for name in names:
            if not any(name in other for other in taken) and size % mesh.shape[name] == 0:
                own, size = (*own, name), size // mesh.shape[name]
        taken.append(own)
    return taken


def _resharded(arrays: Any, mesh: Any, spec: PartitionSpec) -> Any:
    """Along explicit axes, which are part of an array's type. Along the others the compiler moves the data."""
    if not mesh.explicit_axes:
        return arrays
    named = ([part] if isinstance(part, str) else part or () for part in spec)
    explicit = (tuple(name for name in names if name in mesh.explicit_axes) for names in named)
    return jax.sharding.reshard(arrays, NamedSharding(mesh, PartitionSpec(*explicit)))


@functools.cache
def _is_exact(name: str, dtype: Any, group: int, size: int, value_size: int, is_windowed: bool) -> bool:
    """Whether a kernel runs on this device with such heads, and gives the values and gradients of the blockwise one."""

    def results(kernel: Kernel) -> list[Any]:
        random = np.random.default_rng(0)
        shapes = (group, size), (1, size), (1, value_size), (group, value_size)
        *inputs, cotangent = (jnp.asarray(random.normal(size=(2, 320, *shape)), dtype) for shape in shapes)
        inputs[0] /= math.sqrt(size)
        owners = np.repeat([1, 0, 2, 3, 0, 1, 2], [9, 7, 200, 64, 40, 150, 170]).reshape(2, 320)
        slots, is_real = Slots.of_segments(jnp.asarray(owners)), owners[..., None, None] > 0
        window = 40 if is_windowed else None
        output, backward = jax.vjp(jax.jit(lambda *arrays: kernel(*arrays, slots, window) * is_real), *inputs)
        return [np.asarray(array, np.float32) for array in (output, *backward(cotangent))]

    def trial() -> bool:
        pairs = zip(results(_KERNELS[name]), results(blockwise), strict=True)
        return all(np.abs(found - wanted).max() <= 0.05 * np.abs(wanted).max() for found, wanted in pairs)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # which is outside the caller's trace and mesh
        outcome = thread.submit(trial)
    if (fault := outcome.exception() or (None if outcome.result() else "its result differs")) is not None:
        logging.getLogger("turnpack").info("attention is blockwise, as %s does not fit: %s", name, fault)
    return fault is None
