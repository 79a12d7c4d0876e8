"""Every mistake in a program is an `Error` with a place, a cause and help."""

import random
import re
from pathlib import Path

import pytest

import spmdpart
from spmdpart.base.errors import Error
from spmdpart.base.spans import Source
from spmdpart.grammar.elaborate import constant_expression, elaborate
from spmdpart.grammar.functions import BUILTINS
from spmdpart.grammar.parser import read_source

EXAMPLES = Path(__file__).parent.parent / "examples"
HEAD = """mesh data = 2, model = 2
const N = 4
input x: f32[N, 6]
input ids: i32[N]
def dense(x) {
    param w: f32[6, 6]
    return x @ w
}
"""

# The program after HEAD, with «» around what the carets must mark, and then words from the message or the help.
MISTAKES = [
    ("y = x +«\n»", "ends too soon"),
    ("y = «(»x + 1", "never closed"),
    ("y = «[»x, 1)", "add ]"),
    ("y = x«)»", "closes nothing"),
    ('y = «"»abc', "string is never closed"),
    ("y = x«;» z = x", "one statement per line"),
    ("y = x «x»", "missing comma"),
    ("x +«=» 1", "x = x + y"),
    ("inptu «z»: f32[2]", "did you mean input?"),
    ("input z «f32»[2]", "input x: f32[8, 16]"),
    ("«state» = x", "reserved word"),
    ("y = «1__0»", "malformed"),
    ("«x[0]» = 1", "scatter"),
    ("«x + 1»", "not used"),
    ("«return x»", "outside a function"),
    ("y = «idz» + 1", "did you mean ids?"),
    ("y = sum(x, keepdims=«True»)", "write true"),
    ("y = «nn».rms_norm(x)", "import nn"),
    ("«import nnn»", "did you mean nn?"),
    ("import nn\ny = «nn.rmsnorm»(x)", "did you mean rms_norm?"),
    ("y = «x.reshape»([24])", "reshape(x, ...)"),
    ("y = «x(1)»", "cannot call"),
    ("y = «sum(x, axes=0)»", "did you mean axis?"),
    ("y = «top_k(x)»", "top_k(x, k)"),
    ("y = «dense(x, x)»", "too many arguments"),
    ("«a, b, c = top_k(x, 2)»", "into 3 names"),
    ("y = 2 * («x + ids»)", "do not broadcast"),
    ("y = «(x + 1) * ids» - 1", "do not broadcast"),
    ("y = «take(x[:0], ids, axis=0)»", "empty"),
    ("y = «x @ x»", "6 columns"),
    ('y = «einsum("ab,ac->bc", x, x.T)»', "both 4 and 6"),
    ('y = «einsum("abc->a", x)»', "2 letters"),
    ("y = «reshape(x, [5, -1])»", "cannot reshape"),
    ("y = «reshape(x, [N / 2, 12])»", "use //"),
    ("y = «sum(x, axis=2)»", "no axis 2"),
    ("y = «x[4]»", "outside dimension 0"),
    ("y = «x[x > 0]»", "use where"),
    ("y = x[«ids:»]", "dynamic_slice"),
    ("y = «x & x»", "bools or integers"),
    ("y = «ids + 2 ** 40»", "does not fit in i32"),
    ("y = «N // 0»", "division by zero"),
    ("if «x[0, 0] > 0» { y = x }", "use where"),
    ("«input z: f32»", "f32[8, 16]"),
    ("input z: «f32[-N]»", "negative"),
    ("input z: f32[2] on «[data, _]»", "as in [data]"),
    ("input z: f32[2, 2] on «[data, data]»", "twice"),
    ("input z: f32[2] on [«modle»]", "did you mean model?"),
    ('input z: f32[2] on «["data"]»', "without quotes"),
    ("«param z: f32[2] = 0»", "zeros, ones or normal"),
    ("«input x: f32[2]»", "declared twice"),
    ("const «z = x»", "leave out the word const"),
    ("«mesh more = 2»", "one mesh statement"),
    ("state s: f32[2]\n«s = x»", "f32[2]"),
    ("state s: f32[2]\ndef f() { «s = s + 1» }\nf()", "return the new value"),
    ("repeat i in 2 { «output y = x» }", "top level"),
    ("repeat i in «ids» { x = x }", "number of trips"),
    ("repeat i in 2 «(pipline=model)» { x = x }", "did you mean pipeline?"),
    ("repeat i in 2 { x = «x»[1:] }", "changes its type"),
    ("repeat i in 2 { y = x }\nz = «y»", "only inside a repeat"),
    ("ys = []\nrepeat i in 2 { ys = «ys» + [x] }", "cannot carry"),
    ("y = «grad(x, x)»", "scalar"),
    ("y = «attention(x, x, x)»", "[batch, tokens, heads, width]"),
    ("y = «route_top2(x, capacity=N / 2)»", "in route_top2"),
    ("y = «route_topk(x, 7)»", "7 largest of 6"),
    ("y = «route_grouped(x, 4, 4)»", "groups must divide"),
    ("y = «route_topk(x, 2, mask=ids)»", "must be bool"),
    ("y = «dispatch(x.T, route_topk(x, 2))»", "routes are for [4] tokens"),
    ("y = «combine(x, x)»", "must be routes"),
    ("y = «route(ids[:, none], 1.0, 4).aux_loss»", "gates=gates"),
    ("import nn\ny = «nn.cross_entropy(x, ids[:2])»", "in nn.cross_entropy"),
    ("y = «2 ** 10 ** 10»", "128 bits"),
    ("y = «[0] * 10 ** 12»", "65,536 entries"),
    ("for i in «range(10 ** 30)» { x = x }", "65,536 entries"),
    ("a = [0]\nfor i in range(99) { a = «[a, a]» }", "65,536 entries"),
    ("y = «zeros([2 ** 30] * 3)»", "too large"),
    ("y = «zeros([1] * 17)»", "at most 16 dimensions"),
    ("def f(x) { return «f(x)» }\ny = f(x)", "64 deep"),
    (f"y = {'(' * 64}«(»x{')' * 65}", "64 deep"),
]


def error_in(text, **options):
    with pytest.raises(Error) as caught:
        elaborate(Source("test.spmd", text), **options)
    assert caught.value.help
    return caught.value


@pytest.mark.parametrize(("program", "words"), MISTAKES, ids=lambda text: ascii(text)[1:40])
def test_a_mistake_is_marked_and_explained(program, words):
    before, marked, after = re.split("[«»]", HEAD + program)
    error = error_in(before + marked + after)
    line, column = before.count("\n") + 1, len(before.rpartition("\n")[2]) + 1
    assert (error.span.line, error.span.column, error.span.end_column) == (line, column, column + len(marked))
    assert words in str(error)


def test_an_error_in_a_function_names_the_call():
    assert str(error_in(HEAD + "output y = dense(dense(x))")) == (
        "dense.w is declared twice\n"
        " --> test.spmd:6:5\n"
        "6 |     param w: f32[6, 6]\n"
        "  |     ^^^^^^^^^^^^^^^^^^\n"
        "  = the first time was at test.spmd:6:5\n"
        "  = in dense, called at test.spmd:9:12\n"
        "help: give each call its own scope (f(x) as dense2, or as dense[i]), and each repeat its own counter"
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mesh": {"modle": 2}}, "did you mean model?"),
        ({"mesh": {"data": 0}}, "positive integer"),
        ({"mesh": {"data": 10**9}}, "too large"),
        ({"consts": {"M": 2}}, "its consts are N"),
        ({"consts": {"N": {}}}, "cannot be a dict"),
        ({"consts": {"N": constant_expression("many")}}, "many is not defined"),
        ({"layouts": {"w": "[_, _]"}}, "did you mean dense.w?"),
        ({"layouts": {"dense.*": "[_]"}}, "does not fit dense.w"),
        ({"layouts": {"z": "[_]"}}, "does not fit z"),
        ({"layouts": {"x": "[data"}}, "never closed"),
    ],
    ids=str,
)
def test_a_wrong_override_is_explained(options, words):
    assert words in str(error_in(HEAD + "z = dense(x)\noutput y = z", **options))


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("", "no output"),
        ("for i in range(60000) { for j in range(60000) { y = 1 } }", "steps to unroll"),
        ("for i in range(60000) { x = sin(cos(exp(x))) }", "tensor operations"),
        ("y = " + "-" * 5000 + "1", "64 deep"),
        ("y = x" + ".T" * 5000, "64 deep"),
        ("a = []\nfor i in range(1500) { a = [a] }\nconst b = a", "too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_a_runaway_program_is_refused(program, words):
    assert words in str(error_in(HEAD + program))


def test_an_axis_whose_name_would_abort_xla_is_refused():
    assert "use ASCII" in str(error_in("mesh données = 2\noutput y = 1"))


def test_an_import_cycle_is_named(tmp_path):
    (tmp_path / "a.spmd").write_text("import b")
    (tmp_path / "b.spmd").write_text("import a")
    assert "a imports b imports a" in str(error_in("import a", directory=tmp_path))


def test_an_unreadable_file_is_named(tmp_path):
    (tmp_path / "wide.spmd").write_text("output y = 1", encoding="utf-16")
    for name, words in [("wide.spmd", "not UTF-8"), ("missing.spmd", "cannot read"), ("", "cannot read")]:
        with pytest.raises(Error, match=words):
            read_source(tmp_path / name)


ATOMS = ["0", "1", "-1", "2", "6", "0.5", "inf", "2 ** 40", "true", "none", "?", "_", "...", '"ab"', "bf16", "bool"]
ATOMS += ["[]", "[0]", "[1, 2]", "[[1, 0]]", "sum", "f32[2]"]
TENSORS = ["x", "x", "x", "ids", "ids[0]", "x > 0", "x[:0]", "x[none]", "x[none, none]", "ids[:, none]", "ids * 0.5"]


def assert_plan_or_error(text):
    try:
        model = spmdpart.compile(text)
        assert model.report() and compile(model.emit(), "emitted", "exec")
    except Error as error:
        assert error.span and error.help and str(error), text
    except Exception as error:
        raise AssertionError(text) from error


def mutated(rng, text):
    tokens = re.findall(r'"[^"\n]*"|\w+|\s+|.', re.sub("#.*", "", text))
    for _ in range(rng.choice([1, 1, 2])):
        is_word = rng.random() < 0.8
        places = [i for i, token in enumerate(tokens) if token.strip(" ") and token.isalnum() == is_word]
        others = [tokens[rng.choice(places)], rng.choice(ATOMS + list(BUILTINS) if is_word else "+-*/@<,.:=([{ ")]
        tokens[rng.choice(places)] = rng.choice(others)
    return "".join(tokens)


def test_a_mutated_program_gives_a_plan_or_an_error(count=200, seed=0):
    rng, programs = random.Random(seed), [path.read_text(encoding="utf-8") for path in sorted(EXAMPLES.glob("*.spmd"))]
    programs += [HEAD + re.sub("[«»]", "", program) for program, _ in MISTAKES if "repeat" in program]
    for _ in range(count):
        assert_plan_or_error(mutated(rng, rng.choice(programs)))


def test_any_arguments_give_a_plan_or_an_error(count=1500, seed=0):
    rng = random.Random(seed)
    names = [*BUILTINS, "route", "route_top2", "route_topk", "route_grouped", "imbalance"]
    for _ in range(count):
        arguments = [rng.choice(TENSORS if rng.random() < 0.9 / (1 + i) else ATOMS) for i in range(rng.randint(1, 4))]
        operator = rng.choice(["+", "-", "*", "/", "//", "%", "**", "@", "&", "<<", "<", "==", "in"])
        listed = ", ".join(arguments)
        forms = [f"{rng.choice(names)}({listed})", f"x[{listed}]", f"({arguments[0]}) {operator} ({arguments[-1]})"]
        assert_plan_or_error(f"input x: f32[4, 6]\ninput ids: i32[4]\noutput y = {rng.choices(forms, [8, 1, 1])[0]}")
