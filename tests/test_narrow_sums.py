"""No sum that the compiler makes stalls in bf16 or overflows in f16, wherever the mesh and the loops cut it."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import SLOW
from test_exchange import cluster

import spmdpart

# Each gives y, the sum of x's N entries. A gradient's terms are the cotangents x, of a weight that they all share.
FORWARD = {
    "sum": "y = sum(x)",
    "cumsum": "y = cumsum(x)[-1]",
    "matmul": "y = shard(x @ ones([N, 8], T), [d])[0]",
    "scaled": "y = sum(reshape(x, [N, 1]) * ones([N, 2], T), axis=0)[0] * one",
    "scatter": "y = scatter_add(zeros([2], T), zeros([N], i32), x)[0]",
    "conv": "y = conv(reshape(x, [1, 1, N]), ones([1, N, 1], T))[0, 0, 0]",
    "microbatches": "h, y = x, 0; repeat i in 1 (pipeline=d, microbatches=M) {; h = h * one; y = y + sum(h); }",
}
BACKWARD = {
    "broadcast": "z = one * ones([N], T)",
    "gather": "z = stack([one, one * 0])[zeros([N], i32)]",
    "shared by trips": "z = zeros([N], T); repeat i in N {; z = where(arange(N) == i, one, z); }",
    "shared by microbatches": "z = ones([N], T); repeat i in 1 (pipeline=d, microbatches=M) {; z = z * one; }",
    "a stage's weight": "z, w = ones([N], T), one[none]; repeat i in 1 (pipeline=d, microbatches=M) {; z = z * w[i]; }",
    "attention": "z = attention(zeros([N, 1, 1], T), zeros([1, 1, 1], T), reshape(one, [1, 1, 1]))[:, 0, 0]",
    "shared by calls": "parts = []; for i in range(N) {; parts = parts + [one * row[i]]; }; z = stack(parts)",
}
PROGRAMS = FORWARD | {
    name: f"{text}; y = grad(sum(cast(shard(z, [d]), f32) * cast(x, f32)), one)" for name, text in BACKWARD.items()
}


def total(name, dtype, terms, devices, microbatches, **options):
    head = f"mesh d = {devices}; const T = {dtype}, N = {len(terms)}, M = {microbatches}"
    inputs = "input x: T[N] on [d]; input one: T[]; input row: T[N] on [_]"
    model = spmdpart.compile(f"{head}; {inputs}; {PROGRAMS[name]}; output y".replace("; ", "\n"), **options)
    return float(model(x=terms, one=1.0, row=np.ones(len(terms)))["y"])


@pytest.mark.parametrize("order", [range(8), [0, 4, 1, 5, 2, 6, 3, 7]], ids=["devices", "microbatches"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_f16_terms_that_cancel_do_not_overflow(name, order):
    terms = np.array([40000.0] * 4 + [-40000.0] * 3 + [-39000])[order]
    assert total(name, "f16", terms, 2, 2) == pytest.approx(1000, abs=32)


@pytest.mark.parametrize("options", ["shared=true", "pipeline=d, microbatches=2"])
@pytest.mark.parametrize("devices", [1, 2])
def test_the_gradient_of_an_f32_weight_that_a_loop_reads_in_f16_need_not_fit_in_f16(options, devices):
    body = f"repeat i in 2 ({options}) {{\nparam w: f32[1, 1] = ones\nh = h @ cast(w, f16)\n}}"
    text = f"mesh d = {devices}\ninput h: f16[4, 1]\n{body}\noutput loss = sum(cast(h, f32))"
    model = spmdpart.compile(text, grad="loss")
    assert np.sum(model(**model.init(0), h=np.full((4, 1), 40000.0))["grad:i.w"]) == 2 * 4 * 40000


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_long_bf16_sum_does_not_stall(name):
    terms = np.array([256] + [1] * 32 + [256]) if name == "shared by calls" else np.ones(320)  # that one is unrolled
    assert total(name, "bf16", terms, 2, len(terms)) == terms.sum()


@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(sorted(PROGRAMS.keys() - {"shared by calls"})),
    st.sampled_from(["f16", "bf16"]),
    st.integers(1, 8),
    st.sampled_from([(1, 600), (3, 200), (300, 2), (600, 1)]),
    st.sampled_from([None, SLOW]),
)
def test_drawn_sums_are_rounded_about_once(name, dtype, devices, cut, hardware):
    half = np.random.default_rng(devices).integers(64, 128, 300)  # exact in either type, also when scaled
    terms = np.concatenate([16 * half, 16 * (1 - half)] if dtype == "f16" else [half, half])
    assert total(name, dtype, terms, devices, cut[0], hardware=hardware) == pytest.approx(terms.sum(), rel=0.01)


@pytest.mark.parametrize(("capacity", "hardware"), [(8, None), (8, "levels"), ("none", None), ("none", "ragged")])
def test_experts_rows_that_cancel_do_not_overflow(capacity, hardware):
    text = f"""
        mesh e = 8
        input x: f16[8, 8, 512] on [e, _, _]
        input signs: f16[8, 1, 1, 1] on [e, _, _, _]
        routes = route(broadcast_to([0, 1, 6, 7], [8, 8, 4]), 1.0, count=8, capacity={capacity})
        output y on [e, _, _] = combine(split(dispatch(x, routes), 0, e) * signs, routes)
    """
    model = spmdpart.compile(text, hardware=hardware and cluster(4, ragged=hardware == "ragged"))
    signs = np.array([1, 1, 0, 0, 0, 0, -1, -0.5]).reshape(8, 1, 1, 1)
    assert (np.asarray(model(x=np.full((8, 8, 512), 40000), signs=signs)["y"]) == 20000).all()


@pytest.mark.parametrize(("dtype", "devices", "width"), [("bf16", 32, 2), ("bf16", 64, 4), ("f16", 2, 4)])
def test_a_sum_over_devices_travels_in_f32_only_where_it_could_stall_or_overflow(dtype, devices, width):
    text = f"mesh d = {devices}\ninput x: {dtype}[4096, 64] on [d, _]\noutput y on [_] = sum(x, axis=0)"
    assert spmdpart.compile(text).report()["bytes_per_device"] == 2 * (devices - 1) * 64 * width // devices


def test_many_ties_share_a_maximums_gradient():
    model = spmdpart.compile("input x: f16[70000]\noutput g = grad(cast(max(x), f32) * 1000, x)")
    np.testing.assert_allclose(model(x=np.ones(70000))["g"], 1 / 70, rtol=1e-3)
