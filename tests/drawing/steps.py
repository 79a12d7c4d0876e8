"""What a drawn program can be made of. Each step adds a line or a few to a `Writer`."""

import math
import random

import numpy as np
from support import LAGGING, SLOW

from drawing.program import Remat, Repeat
from drawing.reference import NUMPY
from drawing.writer import Style, Unfit, Writer

STEPS = []
ANY, NUMBERS, ARRAYS = "fib", "fi", range(1, 5)


def draw_program(seed, length, with_gradients=False, style=Style(), last_step=None):  # noqa: B008
    w = Writer(random.Random(seed), style)
    w.pick(ranks=ARRAYS)
    take_steps(w, length)
    while last_step and not w.attempt(last_step):
        take_steps(w, 1)
    results = w.unused(w.visible) + [x for x in w.visible if x.name in w.used and x.name[0] == "v" and w.chance(0.1)]
    w.program.outputs = {x.name: w.port_layout(x.shape) for x in results}
    w.program.is_narrow = any(x.is_narrow for x in w.tensors.values())
    weights = {name: x for name, x in w.program.inputs.items() if x.value.dtype.kind == "f" and x.kind != "state"}
    if with_gradients and weights:
        floats = [x for x in w.visible if x.kind == "f" and (x in results or x == w.visible[0])]
        w.write("loss", " + ".join(f"sum(sin(cast({x}, f32)))" for x in floats))
        w.program.outputs = {"loss": "[]"} | {x.name: w.program.outputs[x.name] for x in results if w.chance(0.3)}
        for name, x in weights.items():
            w.program.gradients[name] = x.layout if style.is_plain or w.chance(0.5) else w.port_layout(x.value.shape)
        for x in (x for x in w.twins if x in w.visible):
            w.program.gradients[x.name], w.program.shapes[x.name] = w.port_layout(x.shape), x.shape
    if not style.is_plain:
        w.program.options = {"hardware": w.choice(None, None, None, SLOW, LAGGING)}
    return w.program


def take_steps(w, count):
    steps = [step for step in STEPS if step.is_plain >= w.style.is_plain]
    while count:
        count -= w.attempt(w.rng.choices(steps, [step.weight for step in steps])[0])


def step(weight=1.0, is_plain=True):
    def register(function):
        function.weight, function.is_plain = weight, is_plain
        STEPS.append(function)
        return function

    return register


@step(4)
def annotation(w):
    x = w.pick(ANY, ARRAYS)
    w.let(f"shard({x}, {w.pin(x.shape)})", "moves")


@step(2)
def smooth(w):
    forms = ["tanh($)", "sin($)", "cos($)", "sigmoid($)", "gelu($)", "silu($)", "exp(tanh($))", "1 / (2 + sin($))"]
    forms += ["log($ * $ + 1)", "sqrt($ * $ + 1)", "rsqrt($ * $ + 1)", "(2 + sin($)) ** cos($)", "$ / 3"]
    w.let(w.choice(*forms).replace("$", w.pick().name), "rounds")


@step()
def kinked(w):
    forms = ["relu($)", "abs($)", "clip($, -1, 2)", "$ % 3", "$ // 2", "$ ** 2"]
    w.let(w.choice(*forms).replace("$", w.pick(NUMBERS, exact=True).name))


@step(2)
def affine(w):
    w.let(w.choice("-$", "$ * 2", "$ + 1", "3 - $", "$ / 2", "stop_gradient($) + $").replace("$", w.pick(NUMBERS).name))


@step(1.5, is_plain=False)
def twins(w):
    """Two tensors that the compiler would merge or fold, each of which has its own gradient."""
    x = w.pick(ranks=ARRAYS)
    forms = [["$[:]", "$ * 1.0", "$.T.T", f"reshape($, {list(x.shape)})"], ["sin($)"], ["$.T"], ["ones_like($)"]]
    spellings = w.choice(*forms)
    first, second = (w.let(w.choice(*spellings).replace("$", x.name), "rounds") for _ in range(2))
    w.let(f"{first}.T.T * 3 + {second} * {second}", "rounds")
    w.twins += w.choice([first], [second], [first, second])


@step(3)
def arithmetic(w):
    x = w.pick(NUMBERS)
    operands = w.rng.sample([x, w.like(w.broadcastable(x.shape), w.choice(x.kind, x.kind, "f"))], 2)
    w.let(f"{operands[0]} {w.choice(*'++-*')} {operands[1]}")


@step()
def comparison(w):
    x = w.pick(NUMBERS, exact=True)
    y = w.like(w.broadcastable(x.shape), x.kind, exact=True)
    test = f"{x} {w.choice('<', '<=', '==', '!=', '>', '>=')} {y}"
    logic = f"~({test}) {w.choice(*'&|^')} ({x} > 0)"
    w.let(w.choice(test, logic, f"maximum({x}, {y})", f"minimum({x}, {y})"), "moves")


@step()
def selection(w):
    x = w.pick(NUMBERS)
    other = w.choice(0, 1, w.like(w.broadcastable(x.shape), x.kind))
    w.let(f"where({w.like(w.broadcastable(x.shape), 'b')}, {x}, {other})", "moves")


@step(0.7)
def conversion(w):
    dtype = w.choice(*w.floats, "i32", "bool")
    w.let(f"cast({w.pick(ANY, exact=dtype not in w.floats)}, {dtype})")


def _axes(w, x):
    return tuple(w.rng.sample(range(x.rank), w.choice(1, 1, w.rng.randint(1, x.rank))))


@step(4)
def reduction(w):
    name = w.choice("sum", "sum", "sum", "mean", "mean", "max", "min", "logsumexp", "any", "all")
    kinds = {"logsumexp": "f", "any": "b", "all": "b"}.get(name, ANY)
    x = w.pick(kinds, ARRAYS, exact=name in ("max", "min"))
    effect = "rounds" if name in ("mean", "logsumexp") else "adds"
    w.let(f"{name}({x}, axis={_axes(w, x)}, keepdims={w.choice('true', 'false')})", effect)


@step()
def softmax(w):
    x = w.pick(ranks=ARRAYS)
    w.let(f"{w.choice('softmax', 'log_softmax')}({x}, axis={w.axis(x)})", "rounds")


@step()
def cumsum(w):
    x = w.pick(ANY, ARRAYS)
    w.let(f"cumsum({x}, axis={w.axis(x)})")


@step(2)
def ordering(w):
    x, name = w.pick(NUMBERS, ARRAYS, exact=True), w.choice("top_k", "top_k", "argmax", "argmin", "sort", "argsort")
    if name == "top_k":
        w.let(f"top_k({x}, {w.rng.randint(1, min(x.shape[-1], 8))})", "moves", results=2)
    else:
        option = "descending" if "sort" in name else "keepdims"
        w.let(f"{name}({x}, axis={w.axis(x)}, {option}={w.choice('true', 'false')})", "moves")


@step(3)
def matmul(w):
    x = w.pick(NUMBERS, ARRAYS)
    w.let(f"{x} @ {w.like((x.shape[-1], w.size()), x.kind)}")


@step(2)
def einsum(w):
    x = w.pick(ranks=ARRAYS)
    sizes = dict(zip("ijkl", x.shape)) | {letter: w.size() for letter in "mn"[: w.choice(0, 1, 1, 2)]}
    left = "ijkl"[: x.rank]
    right = [letter for letter in sizes if letter not in left or w.chance(0.6)]
    out = [letter for letter in sizes if w.chance(0.3 if letter in left and letter in right else 0.9)]
    right, out = ("".join(w.rng.sample(letters, len(letters))) for letters in (right, out))
    w.let(f'einsum("{left},{right}->{out}", {x}, {w.like([sizes[letter] for letter in right])})')


@step(3)
def reshape(w):
    x = w.pick(ANY, ARRAYS)
    first = w.axis(x)
    stop = w.rng.randint(first + 1, x.rank)
    sizes = [math.prod(x.shape[first:stop])]
    for _ in range(w.choice(0, 1, 1, 2)):
        divisor = w.choice(*(n for n in range(1, sizes[-1] + 1) if sizes[-1] % n == 0))
        sizes[-1:] = divisor, sizes[-1] // divisor
    w.let(f"reshape({x}, {[*x.shape[:first], *sizes, *x.shape[stop:]]})", "moves")


@step(2)
def layout_only(w):
    x = w.pick(ANY, ARRAYS)
    grown = [w.size(), *(w.size() if size == 1 else size for size in x.shape)]
    order = f"transpose({x}, {w.rng.sample(range(x.rank), x.rank)})"
    others = f"broadcast_to({x}, {grown})", f"expand_dims({x}, {w.axis(x)})", f"squeeze({x})"
    w.let(w.choice(order, order, f"swapaxes({x}, 0, -1)", *others), "moves")


@step(2)
def subscript(w):
    def item(size):
        start, stop = sorted(w.rng.sample(range(size + 1), 2))
        cuts = f"{start}:{stop}", f"{start}:", f":{stop}", f"{start}::{w.choice(2, 3)}", f"{stop}::{w.choice(-1, -2)}"
        return w.choice(":", ":", ":", ":", str(start - size), *cuts)

    x = w.pick(ANY, ARRAYS)
    w.let(f"{x}[{', '.join(map(item, x.shape))}]", "moves")


@step(1.5)
def joining(w):
    x = w.pick(ANY, ARRAYS)
    axis, name = w.axis(x), w.choice("concatenate", "concatenate", "stack")
    parts = [x]
    for _ in range(w.choice(1, 1, 2, 4)):
        size = x.shape[axis] if name == "stack" or w.chance(0.3) else w.size()
        parts.insert(w.choice(0, len(parts)), w.like((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.kind))
    w.let(f"{name}([{', '.join(map(str, parts))}], axis={axis})", "moves")


@step()
def padding(w):
    x, mode = w.pick(NUMBERS, ARRAYS), w.choice("constant", "constant", "edge", "reflect", "symmetric", "wrap")
    widths = [[w.rng.randrange(min(size, 4)) for _ in range(2)] if w.chance(0.6) else [0, 0] for size in x.shape]
    fill = f", constant_values={w.choice(0, 2)}" if mode == "constant" else ""
    w.let(f'pad({x}, {widths}, mode="{mode}"{fill})', "moves")


@step()
def rotation(w):
    x = w.pick(ANY, ARRAYS)
    w.let(w.choice(f"roll({x}, {w.rng.randint(-9, 9)}, {w.axis(x)})", f"flip({x}, {_axes(w, x)})"), "moves")


def _indices(w, shape, size, overshoot=2):
    return w.declare(shape, "i", -size - overshoot, size + overshoot)


@step(2)
def gather(w):
    x = w.pick(NUMBERS, ARRAYS)
    axis, shape = w.axis(x), w.shape(w.choice(0, 1, 1, 2))
    fill = f"fill_value={w.choice(0, 3)}"
    match w.choice("take", "along", "subscript"):
        case "take":
            mode = w.choice(fill, 'mode="clip"', 'mode="wrap"')
            w.let(f"take({x}, {_indices(w, shape, x.shape[axis])}, axis={axis}, {mode})", "moves")
        case "along":
            shape = [w.size() if dim == axis else w.choice(size, size, 1) for dim, size in enumerate(x.shape)]
            w.let(f"take_along_axis({x}, {_indices(w, shape, x.shape[axis])}, axis={axis}, {fill})", "moves")
        case "subscript":
            key = [
                _indices(w, shape, n, 0).name if dim == axis or w.chance(0.3) else ":" for dim, n in enumerate(x.shape)
            ]
            w.let(f"{x}[{', '.join(key)}]", "moves")


@step(1.5)
def scatter(w):
    x, shape = w.pick(NUMBERS, ARRAYS), w.shape(w.choice(0, 1, 1, 2))
    indices = [_indices(w, shape, size).name for size in x.shape[: w.choice(1, 1, 2)]]
    updates = w.like((*shape, *x.shape[len(indices) :]), x.kind)
    w.let(f"{w.choice('scatter', 'scatter_add')}({x}, [{', '.join(indices)}], {updates})")


@step(1.5)
def window(w):
    x = w.pick(ANY, ARRAYS)
    axis = w.axis(x)
    size = w.rng.randint(1, min(x.shape[axis], w.size()))
    start = w.loops[-1][0] if w.loops and w.chance(0.5) else _indices(w, (), x.shape[axis])
    if w.chance(0.5):
        w.let(f"dynamic_slice({x}, {start}, {size}, {axis})", "moves")
    else:
        update = w.like((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.kind)
        w.let(f"dynamic_update_slice({x}, {update}, {start}, {axis})", "moves")


@step(0.7)
def creation(w):
    x = w.pick("fi", ARRAYS)
    forms = [f"{x} + arange({x.shape[-1]}) % 3", f"{x} * full({list(x.shape)}, 2)", f"{x} + ones_like({x})"]
    if x.kind == "i":
        forms = [f"one_hot({x}, {w.size()}, axis={w.axis(x)})"]
    w.let(w.choice(*forms))


@step(0.7, is_plain=False)
def noise(w):
    x, seed = w.pick(ranks=ARRAYS), [str(w.rng.randrange(99)), *(counter for counter, _ in w.loops)]
    w.let(f"{x} * random_{w.choice('uniform', 'normal')}([{', '.join(seed)}], {list(x.shape)})", "rounds")


@step(1.5)
def conv(w):
    x = w.pick(ranks=(3, 4))
    space, groups = range(x.rank - 2), w.choice(1, w.choice(*(n for n in (1, 2, 3, 4, 8) if x.shape[-1] % n == 0)))
    out = groups * max(w.size() // groups, 1)
    kernel = w.like((*(w.choice(1, 2, 3, 3, 5) for _ in space), x.shape[-1] // groups, out))
    stride, dilation = ([w.choice(1, 1, 1, 2, 3) for _ in space] for _ in range(2))
    padding = w.choice('"SAME"', '"SAME"', '"VALID"', [[w.rng.randrange(4), w.rng.randrange(4)] for _ in space])
    w.let(f"conv({x}, {kernel}, stride={stride}, padding={padding}, dilation={dilation}, groups={groups})")


@step(1.5)
def attention(w):
    q = w.pick(ranks=(4,))
    (batch, queries, heads, width), keys = q.shape, w.choice(q.shape[1], w.size())
    key_heads = w.choice(heads, *(n for n in range(1, heads) if heads % n == 0))
    k, v = (w.like((batch, keys, key_heads, size)) for size in (width, w.choice(width, w.size())))
    options = {
        "causal": lambda: "true",
        "mask": lambda: w.like(w.broadcastable((batch, heads, queries, keys)), "b"),
        "q_offset": lambda: w.declare(w.choice((), (batch,)), "i", 0, keys),
        "kv_lengths": lambda: w.declare((batch,), "i", 0, keys + 1),
        "segments": lambda: f"[{w.declare((batch, queries), 'i', 0, 2)}, {w.declare((batch, keys), 'i', 0, 2)}]",
        "window": lambda: w.rng.randint(1, keys),
    }
    chosen = "".join(f", {name}={draw()}" for name, draw in options.items() if w.chance(0.25))
    clean = f"attention({q}, {k}, {v}{chosen})"
    if w.style.is_plain or w.depth or w.chance(0.5):
        w.let(clean, "rounds")
        return
    # Equal scores and one-hot values give each key's weight.
    probes = {"q": np.zeros(q.shape), "k": np.zeros(k.shape), "v": np.zeros((*k.shape[:3], 1)) + np.eye(keys)[:, None]}
    weights = eval(f"attention(q, k, v{chosen})", w.program.scope(NUMPY) | w.program.values | w.scope | probes)
    hidden = w.declare((batch, keys, 1, 1), "b", role="input")
    w.scope[hidden.name][...] = ~weights.any((1, 2))[..., None, None]
    k, v = (f"where({hidden}, {w.choice('inf', '-inf', 'inf - inf')}, {x})" for x in (k, v))
    w.let(f"attention({q}, {k}, {v}{chosen})", "rounds", clean=clean)


def _router(w, tokens):
    """A router's call, its number of experts and its capacity."""
    count, capacity = max(w.size(), 2), w.choice(None, w.size())
    capacity = w.size() if w.style.is_plain else capacity  # without one, the reference's buffer is no fair peer
    mask = f", mask={w.like(tokens, 'b')}" if w.chance(0.3) else ""
    k, limit = w.rng.randint(1, min(count, 3)), f"capacity={capacity or 'none'}"
    gates = f"abs(cast({w.like((*tokens, count), exact=True)}, f32)) + 0.5"
    match w.choice("top2", "topk", "grouped", "own"):
        case "top2" if capacity:
            noise = f", noise=abs(cast({w.declare(tokens)}, f32)) + 0.0123" if w.chance(0.5) else ""
            return f"route_top2({gates}, {limit}{noise}{mask})", count, capacity
        case "grouped" if not capacity:
            groups = w.choice(*(n for n in range(1, 9) if count % n == 0))
            return f"route_grouped({gates}, {groups * min(k, count // groups)}, {groups}{mask})", count, None
        case "own":
            experts, weights = w.declare((*tokens, k), "i", -1, count + 1), w.like((*tokens, k))
            return f"route({experts}, {weights}, {count}, {limit}{mask}, gates={gates})", count, capacity
    return f"route_topk({gates}, {k}, {w.choice('true', 'false')}, {limit}{mask})", count, capacity


def _has_no_small_rows(w, routes, rows):
    is_filled = np.moveaxis(w.scope[routes].places.any(-3), -2, 0)
    return (np.linalg.norm(w.scope[rows], axis=-1)[is_filled] > 0.1).all()


@step(2)
def experts(w):
    x = w.pick(ranks=(2, 3))
    (*groups, tokens, width), routes, rows = x.shape, w.name("routes"), w.name("rows")
    call, count, capacity = _router(w, x.shape[:-1])
    if math.prod(x.shape[:-1]) * count * (capacity or 3 * tokens) > 100 * w.style.most_entries:
        raise Unfit
    read = w.write(routes, call) + w.write(rows, f"dispatch({x}, {routes})")
    for _ in range(w.choice(1, 2, 3)):
        clean = None
        match w.choice("dense", "dense", "bias", "activation", "annotation", *["norm"] * (not w.style.is_plain)):
            case "norm" if not (w.depth or any(y.is_narrow for y in read)) and _has_no_small_rows(w, routes, rows):
                squares = f"sum({rows} * {rows}, axis=-1, keepdims=true)"  # zero in an empty slot
                line, clean = f"{rows} / sqrt({squares})", f"{rows} / sqrt(where({squares} == 0, 1, {squares}))"
            case "dense":
                weights = w.declare((count, width, width := w.size()))
                line = f'einsum("e...m,emh->e...h", {rows}, {weights}) / 2'
            case "bias":
                line = f"{rows} + {w.declare((count, *[1] * len(groups), 1, width))}"
            case "activation" | "norm":
                line = w.choice(f"silu({rows}) * {rows}", f"softmax({rows}, axis=-1)", f"cos({rows})")
            case "annotation":
                line = f"shard({rows}, {w.pin((count, *groups, capacity or tokens, width))})"
        read += w.write(rows, line, clean)
    for field in ["load", "dropped", "aux_loss", "weights", "kept"]:
        if w.chance(0.15):
            w.let(f"{routes}.{field}", "rounds", also_reads=read)
    w.let(f"combine({rows}, {routes})", "rounds", also_reads=read)


@step(0.5, is_plain=False)
def state(w):
    if w.depth:
        raise Unfit
    x = w.pick()
    kept = w.declare(x.shape, role="state")
    w.write(kept.name, f"cast({w.let(f'{kept} / 2 + {x}')}, f32)")


def _loop(w, start, trips, options, write_body):
    """A loop that carries `start`. `write_body` takes the carry, and gives what to add to it and what to sum up."""
    counter, carry = w.name("i"), w.let(f"cast({start}, f32)", "rounds")
    w.scope[counter], first, totals = 0, w.scope[carry.name], []
    with w.nested() as body:
        w.loops.append((counter, trips))
        change, terms = write_body(carry)
        for term in terms:
            totals.append(w.name("v"))
            w.scope[totals[-1]] = 0
            w.write(totals[-1], f"{totals[-1]} + cast({term}, f32)")
        w.write(carry.name, f"tanh({carry} + cast({change}, f32) / 4)")
    for total in totals:
        w.write(total, "0")
    w.scope[carry.name] = first
    w.block.append(Repeat(counter, trips, f"({options}remat={w.choice('true', 'false', 'false')})", body))
    w.block[-1].run(w.scope)
    w.visible.remove(carry)
    w.used.discard(carry.name)
    for name in [*totals, carry.name]:
        w.register(name, False, any(x.is_narrow for x in w.tensors.values()))


@step(2, is_plain=False)
def repeat(w):
    def write_body(carry):
        outer = len(w.visible)
        take_steps(w, w.choice(1, 2, 3))
        made = w.visible[outer:]
        last = next((x for x in made[::-1] if x.shape == carry.shape), None)
        return last or f"mean({made[-1]})", [x for x in w.unused(made) if x != last or w.chance(0.3)]

    if w.depth > 1:
        raise Unfit
    _loop(w, w.pick(), w.choice(1, 2, 3, 4), "", write_body)


@step(1.5, is_plain=False)
def pipeline(w):
    """Its body treats each row alone, and leaves the stages' axis out of its annotations."""
    if w.depth:
        raise Unfit
    start, axis = w.pick(ranks=(2, 3, 4)), w.choice(*w.program.mesh)
    layers = [smooth, affine, arithmetic, matmul, matmul, annotation, noise]
    layers += {2: [], 3: [experts, experts, conv], 4: [attention, conv]}[start.rank]

    def write_body(x):
        w.stage_axis = axis
        for _ in range(w.choice(1, 2, 3)):
            w.visible = [x]
            w.choice(*layers)(w)
            x = w.visible[-1]
        change = x if x.shape == start.shape else f"mean({x}, axis={tuple(range(1, x.rank))}, keepdims=true)"
        return change, w.choice([], [f"sum({x}, axis=(0,))"], [f"mean(mean({x}, axis=(0,)) ** 2)"])

    microbatches = w.choice(*(n for n in range(1, 9) if start.shape[0] % n == 0))
    options = f"pipeline={axis}, microbatches={microbatches}, virtual={w.choice(1, 1, 2)}, "
    _loop(w, start, w.choice(1, 2, 3, 4, 5, 8), options, write_body)


@step(1, is_plain=False)
def remat(w):
    if w.depth > 1:
        raise Unfit
    argument, outer = w.pick(), len(w.visible)
    with w.nested() as body:
        take_steps(w, w.choice(1, 2, 3))
        results = w.unused(w.visible[outer:])
    w.block.append(Remat(w.name("part"), argument.name, ", ".join(map(str, results)), body))
    w.visible += results
