"""The solver, and planning long programs in windows."""

from itertools import product

import numpy as np
import pytest
from support import kinds

import spmdpart
from spmdpart.passes.layout import propagate, solver
from spmdpart.passes.layout.solver import End, Link, solve

SITES, OPTIONS = 6, 3


def tangle(seed):
    """Random costs on links with one or two users, so densely that the linear program is often fractional."""
    rng = np.random.default_rng(seed)

    def link():
        producer, *users = (
            End(site, rng.permutation(OPTIONS)) for site in rng.permutation(SITES)[: rng.integers(2, 4)]
        )
        return Link(producer, users, rng.random((OPTIONS, OPTIONS)) + 4 * np.eye(OPTIONS))

    return list(rng.random((SITES, OPTIONS))), [link() for _ in range(14)]


def price(costs, links, choices):
    def layout(end):
        return end.layouts[choices[end.site]]

    reshards = {(n, layout(link.producer), layout(user)) for n, link in enumerate(links) for user in link.users}
    return sum(own[choice] for own, choice in zip(costs, choices)) + sum(links[n].costs[a, b] for n, a, b in reshards)


def least(costs, links):
    return min(price(costs, links, choices) for choices in product(range(OPTIONS), repeat=SITES))


@pytest.mark.parametrize("seed", range(6))
def test_the_solver_finds_what_brute_force_finds(seed):
    problem = tangle(seed)
    assert price(*problem, solve(*problem)) == pytest.approx(least(*problem))


@pytest.mark.parametrize("seed", range(6))
def test_rounding_in_place_of_branching_stays_near_the_optimum(monkeypatch, seed):
    monkeypatch.setattr(solver, "MOST_BRANCHED", 0)
    problem = tangle(seed)
    assert price(*problem, solve(*problem)) <= 1.5 * least(*problem)


def test_windows_find_the_plan_that_one_solve_finds(monkeypatch):
    program = """
        import nn
        mesh data = 2, model = 4
        input x: f32[16, 256] on [data, _]
        h = x
        for i in range(20) { h = h + nn.feed_forward(h, 1024, hidden_on=model, width_on=_) as block[i] }
        output y on [data, _] = h
    """
    whole = spmdpart.compile(program).report()["bytes_per_device"]
    for name, sites in {"MOST_UNCUT": 0, "WINDOW": 30, "LOOKAHEAD": 10}.items():
        monkeypatch.setattr(propagate, name, sites)
    assert spmdpart.compile(program).report()["bytes_per_device"] == whole == 20 * 2 * (3 / 4) * 8 * 256 * 4


def test_a_whole_weights_gradient_is_not_scattered_only_to_be_gathered():
    program = """
        mesh data = 8
        input x: f32[1024, 256] on [data, _]
        h = x
        repeat layer in 4 {
            param w: f32[256, 256] on [_, _]
            h = tanh(h @ w)
        }
        output loss = sum(h)
    """
    assert kinds(spmdpart.compile(program, grad="loss")) == ["AllReduce", "AllReduce"]
