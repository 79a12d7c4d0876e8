"""Whole training steps on drawn meshes and pipelines, with accumulation, against JAX and optax on one large batch.

Set SPMDPART_JOBS=200 for a long run.
"""

import math
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_close

import spmdpart
from spmdpart.train.settings import Phase, Settings
from spmdpart.train.trainer import Trainer

S, V, M, E, RATE, STEPS = 3, 7, 6, 4, 0.01, 3
PROGRAM = f"""
    import nn
    import routers
    mesh stage = 1, data = 1, model = 1
    const B = 1, L = 1, microbatches = 1, virtual = 1, remat = false, fsdp = false, plain_sum = false
    input tokens: i32[B, {S}] on [data, _]
    input labels: i32[B, {S}] on [data, _]
    input watched: bool[B, {S}]
    param table: f32[{V}, {M}] on [model, _] = normal(1)
    param frozen: f32[{M}] = normal(1)
    h, load, penalty = nn.embed(table, tokens) + stop_gradient(frozen), zeros([{E}], i32), 0.0
    repeat layer in L (pipeline=stage, microbatches=microbatches, virtual=virtual, remat=remat) {{
        param gate: f32[{M}, {E}]
        param w: f32[{E}, {M}, {M}] on [model, data if fsdp else _, _]
        state bias: f32[{E}] = zeros
        scores = sigmoid(h @ gate)
        _, experts = top_k(scores + bias, 2)
        routes = route(experts, take_along_axis(scores, experts), {E})
        h = h + combine(tanh(einsum("ebcm,emn->ebcn", dispatch(h, routes), w)), routes)
        bias, load = routers.balanced_bias(bias, routes, 0.05), load + routes.load
        penalty = penalty + sum(where(watched[..., none], h * h, 0))
    }}
    output load on [_]
    output largest = max(h)
    penalty = penalty / 1001 if plain_sum else 0.1 * penalty / maximum(sum(watched), 1)
    output loss = nn.cross_entropy(nn.unembed(table, h), labels) + penalty
"""


def forward(params, frozen, biases, batch, plain_sum):
    h, loads, penalty = params["table"][batch["tokens"]] + frozen, [], 0
    for gate, w, bias in zip(params["layer.gate"], params["layer.w"], biases):
        scores = jax.nn.sigmoid(h @ gate)
        chosen = jax.nn.one_hot(jax.lax.top_k(scores + bias, 2)[1], E).sum(-2)
        h += jnp.einsum("bse,bsen->bsn", chosen * scores, jnp.tanh(jnp.einsum("bsm,emn->bsen", h, w)))
        loads.append(chosen.sum((0, 1)))
        penalty += (h * h * batch["watched"][..., None]).sum()
    counted, loads = batch["labels"] >= 0, jnp.stack(loads)
    losses = optax.softmax_cross_entropy_with_integer_labels(h @ params["table"].T, batch["labels"] * counted)
    penalty = penalty / 1001 if plain_sum else 0.1 * penalty / jnp.maximum(batch["watched"].sum(), 1)
    loss = (losses * counted).sum() / jnp.maximum(counted.sum(), 1) + penalty
    biases = biases - 0.05 * jnp.sign(loads - loads.mean(1, keepdims=True))
    return loss, ({"loss": loss, "load": loads.sum(0), "largest": h.max(), "tokens": counted.sum()}, biases)


def draw_job(seed):
    """A mesh, consts, the batches in a step, and a seed for the data."""
    draw, mesh = random.Random(seed), {}
    for axis in ("stage", "data", "model"):
        mesh[axis] = draw.choice([size for size in (1, 2, 2, 3, 4) if size * math.prod(mesh.values()) <= 8])
    microbatches = draw.randint(1, 3)
    consts = {"microbatches": microbatches, "B": microbatches * draw.randint(1, 3), "L": draw.randint(1, 5)}
    consts |= {name: draw.random() < 0.5 for name in ("remat", "fsdp", "plain_sum")}
    consts["virtual"] = draw.choice([1, 2, 2])
    return mesh, consts, draw.randint(1, 3), seed


@settings(
    max_examples=int(os.environ.get("SPMDPART_JOBS", 6)),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.builds(draw_job, st.integers(0, 2**32)))
def test_steps_equal_those_of_optax_on_one_large_batch(job):
    mesh, consts, count, seed = job
    model, rng = spmdpart.compile(PROGRAM, mesh=mesh, consts=consts), np.random.default_rng(seed)
    trainer = Trainer(model, Settings((Phase(STEPS, RATE, RATE),), weight_decay=0.1, accumulate=count))
    weights = {name: rng.standard_normal(x.shape, np.float32) / 2 for name, x in trainer.abstract.weights.items()}
    state, frozen, biases = trainer.start(weights), weights.pop("frozen"), weights.pop("layer.bias")
    rule = optax.chain(optax.clip_by_global_norm(1), optax.adamw(RATE, b2=0.95, weight_decay=0.1))

    @jax.jit
    def reference(params, moments, biases, batch):
        gradients, (outputs, biases) = jax.grad(forward, has_aux=True)(
            params, frozen, biases, batch, consts["plain_sum"]
        )
        updates, moments = rule.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, biases, outputs | {"norm": optax.tree.norm(gradients)}

    moments, shape = rule.init(weights), (count * consts["B"], S)
    for done in range(STEPS):
        labels = np.where(rng.random(shape) < rng.random((shape[0], 1)), -100, rng.integers(V, size=shape))
        large = {"tokens": rng.integers(V, size=shape), "labels": labels, "watched": rng.random(shape) < 0.5}
        batches = [{name: np.split(x, count)[number] for name, x in large.items()} for number in range(count)]
        state, result = trainer.compiled(state, *trainer.arguments(batches, done))
        weights, moments, biases, wanted = reference(weights, moments, biases, large)
        assert_close(result.outputs | {"norm": result.gradient_norm, "tokens": result.tokens}, wanted)
        assert_close(state.weights, weights | {"frozen": frozen, "layer.bias": biases}, 1e-3)
        assert_close(state.moments["mu"], optax.tree.get(moments, "mu"))
