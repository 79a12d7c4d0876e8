"""No integer changes on its way into a program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import spmdpart

# A port's dtype, the integers' dtype, one that the port holds, and one that it does not.
NARROWING = [
    ("i32", np.uint32, 2**31 - 1, 3_000_000_000),
    ("f32", np.int32, 2**30, 2**24 + 1),
    ("f32", np.int32, -(2**31), 2**31 - 1),
    ("f32", np.uint32, 2**31, 2**32 - 1),
    ("bf16", np.int16, -256, 257),
    ("f16", np.uint16, 65504, 65535),
    ("i32", np.int64, -(2**31), -(2**31) - 1),
    ("i32", np.uint64, 7, 2**64 - 1),
    ("f32", np.int64, 2**53, 2**53 + 1),
]


def identity(dtype, size=2):
    return spmdpart.compile(f"mesh d = 2\ninput x: {dtype}[{size}] on [d]\noutput y = x")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [np.array, jnp.array])
@pytest.mark.parametrize(("dtype", "source", "held", "changed"), NARROWING)
def test_integers_pass_unless_they_would_change(dtype, source, held, changed, make):
    model = identity(dtype)
    with jax.enable_x64(np.dtype(source).itemsize == 8):
        good, bad = make([1, held], source), make([1, changed], source)
        for call in (lambda x: model(x=x)["y"], lambda x: model.place({"x": x})["x"]):
            assert np.asarray(call(good), float).tolist() == [1, held]
            with pytest.raises(spmdpart.Error, match=f"x is {dtype}.* cannot hold {changed}"):
                call(bad)


@pytest.mark.parametrize("number", [2**31, -(2**31) - 1, 2**63, -(2**70)])
def test_a_python_integer_that_is_too_large_is_named(number):
    with pytest.raises(spmdpart.Error, match=f"cannot hold {number}"):
        identity("i32")(x=[number, number])


def test_padded_integers_are_checked_too():
    padded = identity("i32", 3)(x=[1, 2, 257])["y"]
    assert np.asarray(identity("f16", 3)(x=padded)["y"]).tolist() == [1, 2, 257]
    with pytest.raises(spmdpart.Error, match="cannot hold 257"):
        identity("bf16", 3)(x=padded)


@pytest.mark.parametrize(("dtype", "source"), [("i32", np.uint32), ("f32", np.int32), ("bf16", np.int16)])
def test_a_trace_refuses_a_type_that_may_not_fit(dtype, source):
    model = identity(dtype)
    for call in (lambda x: model(x=x), lambda x: model.place({"x": x})):
        with pytest.raises(spmdpart.Error, match=rf"(?s)cannot hold every {source.__name__}.*\.astype"):
            jax.jit(call)(jnp.ones(2, source))


@pytest.mark.parametrize(("dtype", "source"), [("i32", np.uint16), ("f32", np.int16), ("bf16", np.uint8)])
def test_a_trace_converts_a_type_that_always_fits(dtype, source):
    model, ends = identity(dtype), [np.iinfo(source).min, np.iinfo(source).max]
    assert np.asarray(jax.jit(lambda x: model(x=x)["y"])(jnp.array(ends, source)), float).tolist() == ends


def test_concrete_integers_are_checked_inside_a_trace():
    model = spmdpart.compile("input x: i32[]\ninput w: f32[]\noutput y = x * w")
    good, bad = jnp.array(3, jnp.uint32), jnp.array(3_000_000_000, jnp.uint32)
    assert jax.jit(lambda w: model(x=good, w=w)["y"])(2.0) == 6
    with pytest.raises(spmdpart.Error, match="cannot hold 3000000000"):
        jax.jit(lambda w: model(x=bad, w=w)["y"])(2.0)
