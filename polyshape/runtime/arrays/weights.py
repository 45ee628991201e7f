"""Weights and closed-over constants, on the device."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from polyshape.bucketing import host
from polyshape.ir.package import Package
from polyshape.ir.variant import Variant
from polyshape.kernels import packing
from polyshape.kernels.packing import Form
from polyshape.lowering import compat
from polyshape.lowering.types import Array, Sharding

# By the id of a plain `jax.Array` and a form, so that models share what they pack.
_packed: weakref.WeakValueDictionary[tuple[int, Form], Packed] = weakref.WeakValueDictionary()


class Packed:
    """A weight in the order that the kernels read. It stands in place of the plain array."""

    def __init__(self, plain: Array, sharding: Sharding, form: Form) -> None:
        self.form = form
        self.sharding = sharding
        self.array = _placed(
            packing.pack(np.asarray(host.fetch(plain), jax.typeof(plain).dtype), form), sharding
        )

    def unpacked(self) -> jax.Array:
        array = _placed(packing.unpack(host.fetch(self.array), self.form), self.sharding)
        self.share_as(array)
        return array

    @functools.cached_property
    def plain(self) -> jax.Array:
        """A second copy, made once something needs it: a gradient, or an unpadded program."""
        return self.unpacked()

    def share_as(self, plain: jax.Array) -> None:
        key = id(plain), self.form
        _packed[key] = self
        weakref.finalize(plain, _packed.pop, key, None)


class Unread:
    """A weight that is still in its file, since the model's device can only be compiled for."""

    def __init__(self, read: Callable[[], jax.Array]) -> None:
        self.read = read


def _placed(x: Array, sharding: Sharding) -> jax.Array:
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        return moved(x, sharding).block_until_ready()


def held(x: Array, sharding: Sharding, form: Form | None) -> Array:
    """A weight as a model keeps it."""
    if form is None:
        return on_device(x, sharding)
    found = _packed.get((id(x), form))
    if found is None or found.sharding != sharding:
        found = Packed(x, sharding, form)
        if isinstance(x, jax.Array):
            found.share_as(x)
    return found


def plain(x: Array, keep: bool = True) -> Array:
    """The array behind a weight. Without `keep`, the model holds no more than before."""
    if isinstance(x, Unread):
        return x.read()
    if not isinstance(x, Packed):
        return x
    return x.plain if keep or "plain" in vars(x) else x.unpacked()


def forms_of(package: Package) -> tuple[dict[int, Form], dict[int, Form]]:
    """By position, how to hold the constants and the params: as the first variant takes them."""
    constants: dict[int, Form] = {}
    params: dict[int, Form] = {}
    for variant in reversed(package.variants):
        for position, form in variant.packed.items():
            if position < len(variant.constants):
                constants[variant.constants[position]] = form
            else:
                params[position - len(variant.constants)] = form
    return constants, params


class Weights:
    """The arrays that a model holds, placed where its executables take them.

    Some may be `Packed` or `Unread`.

    Attributes:
        constants: The large arrays that the function closes over.
        params: The arrays of `params`.
        traced: Whether some of those are tracers.
    """

    def __init__(
        self, constants: Sequence[Array] | Mapping[int, Array] = (), params: Sequence[Array] = ()
    ) -> None:
        self.constants = constants
        self.params = params
        self.traced = any(isinstance(x, jax.core.Tracer) for x in params)
        self._taken: dict[tuple[Variant, bool], list[Array]] = {}
        self._repacked: list[Packed] = []

    def plain_params(self, keep: bool = True) -> list[Array]:
        return [plain(x, keep) for x in self.params]

    def of(self, variant: Variant) -> list[Array]:
        """The plain arrays that a variant's programs take, in order."""
        return [*map(plain, self._listed(variant))]

    def taken_by(self, variant: Variant, with_kernels: bool) -> Sequence[Array]:
        """The arrays that an executable takes, each packed or plain as it needs."""
        if not (self.params or self.constants):
            return ()
        key = variant, with_kernels
        found = self._taken.get(key)
        if found is None:
            forms = variant.packed if with_kernels else {}
            listed = enumerate(self._listed(variant))
            found = self._taken[key] = [self._in_form(x, forms.get(i)) for i, x in listed]
        return found

    def _listed(self, variant: Variant) -> list[Array]:
        return [*(self.constants[i] for i in variant.constants), *self.params]

    def _in_form(self, x: Array, form: Form | None) -> Array:
        if form is None:
            return plain(x)
        if not isinstance(x, Packed) or x.form != form:
            x = plain(x, keep=False)
            x = held(x, x.sharding if x.committed else None, form)
            self._repacked.append(x)
        return x.array


def on_device(x: Array, sharding: Sharding = None) -> jax.Array:
    """A device array that later changes to `x` do not reach."""
    if isinstance(x, jax.core.Tracer):
        return x  # type: ignore[return-value]
    return moved(np.array(x) if isinstance(x, np.ndarray) else x, sharding)


def moved(x: Array, sharding: Sharding) -> jax.Array:
    """`x` with a sharding, or, given None, on the default device. It may share `x`'s memory."""
    if isinstance(x, jax.Array):
        if sharding is None and x.committed:
            sharding = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        if sharding is None or x.sharding == sharding:
            return x
    elif sharding is not None and not sharding.is_fully_addressable:
        values = np.asarray(x, jax.typeof(x).dtype)
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    with compat.no_mesh():
        array: jax.Array = jax.device_put(x, sharding)
    return array
