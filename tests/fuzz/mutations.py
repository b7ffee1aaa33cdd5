"""Damages .tx text and ONNX models, from a random generator."""

import re

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

import texpr as tx
from texpr.onnx import converters

_TOKEN = re.compile(r'\s+|`[^`]*`|"[^"]*"|[\w.]+|//|\*\*|->|[<>=!]=|.')
_SYMBOLS = ["+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "^", "<<", ">>", "<", "<=", "==", "!="]
_NUMBERS = ["0", "1", "2", "3", "-1", "7", "64", "0.5", "-0.0", "1e39", "1e-50", "inf", "nan", str(2**31), str(2**64)]
_VALUES = ["true", "None", '"sum"', '""', "[]", "[1, 2]", "(0, -1)", "[[1], [2, 3]]", "f16", "i8", "u64", "bool", "f64"]
_FUNCTIONS = [*tx.ops.__all__, "sum", "max", "argmax", "mean", "scan", "scatter", "let", "cast", "bitcast", "constant"]
_FUNCTIONS += ["where", "equal", "exp", "clip", "maximum", "power", "round", "recur", "size_from"]
_ODDMENTS = [*"()[]{},:;=.#`\"'\\~\n\t\0\ufeff\u00b2\u6743\udc80", "...", ".T", ".shape", ".dtype", "op", "require "]
_INTEGERS = [0, 1, 2, 3, -1, -2, -5, 7, 100, 2**31, -(2**63), 2**63 - 1]


def mutated_text(text, rng):
    """Most changes keep the syntax, so as to reach what lies behind the parser."""
    tokens = _TOKEN.findall(text)
    names = [token for token in tokens if token.isidentifier()]
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.choice([n for n, token in enumerate(tokens) if not token.isspace()])
        token, follower = tokens[at], "".join(tokens[at + 1 : at + 2])
        operand = rng.choice(rng.choice([names, names, _NUMBERS, _VALUES]))
        if rng.random() < 0.15:
            other = rng.randrange(len(tokens))
            choices = [[], [rng.choice(_ODDMENTS)], [token, rng.choice(_ODDMENTS)], tokens[other : other + 9]]
            tokens[at : at + 1] = rng.choice(choices)
        elif token in _SYMBOLS:
            tokens[at] = rng.choice(_SYMBOLS)
        elif token in ")]":
            tokens[at] = rng.choice([f", {operand}{token}", f"{token} {rng.choice(_SYMBOLS)} {operand}"])
        elif follower == "(":
            tokens[at] = rng.choice(_FUNCTIONS)
        elif token[0].isalnum():
            call = f"{rng.choice(_FUNCTIONS)}({', '.join([token, operand, rng.choice(names)][: rng.randint(1, 3)])})"
            tokens[at] = rng.choice([operand, operand, f"({token} {rng.choice(_SYMBOLS)} {operand})", call])
    return "".join(tokens)


def mutated_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(content))
        content[at : at + rng.choice([1, 1, 1, 1, 0, 8])] = rng.randbytes(rng.choice([1, 1, 1, 1, 0]))
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.05 else content)


def _array(rng):
    shape = rng.choice([(), (0,), (1,), (2,), (3,), (4,), (2, 2), (1, 0, 2)])
    values = np.array([rng.choice(_INTEGERS) for _ in range(int(np.prod(shape)))], np.int64).reshape(shape)
    return values.astype(rng.choice(["int64", "int64", "int32", "uint8", "float32", "float64", "bool"]))


def _change_attribute(model, node, rng):
    known = list(onnx.defs.get_schema(node.op_type).attributes) if onnx.defs.has(node.op_type) else []
    name = rng.choice([attribute.name for attribute in node.attribute] * 2 + known or ["axis"])
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    integers = [rng.choice(_INTEGERS) for _ in range(rng.randint(1, 4))]
    others = [rng.choice([0.0, -1.5, np.nan, np.inf]), "", "linear", [0.5], ["a"], numpy_helper.from_array(_array(rng))]
    made = helper.make_attribute(name, rng.choice([integers, integers[0], integers[0], rng.choice(others)]))
    empty = helper.make_attribute(name, [], attr_type=AttributeProto.INTS)
    node.ClearField("attribute")
    node.attribute.extend(kept + rng.choice([[], [empty], *[[made]] * 6]))


def _change_operands(model, node, rng):
    names = ["", *(x.name for x in (*model.graph.input, *model.graph.initializer))]
    names += [name for other in model.graph.node for name in other.output]
    side = rng.choice([node.input, node.input, node.output])
    at = rng.randint(0, len(side))
    side[at : at + rng.choice([0, 1, 1])] = rng.sample(names, rng.choice([0, 1, 1]))


def _change_operator(model, node, rng):
    node.op_type = rng.choice(sorted(kind for _, kind in converters.CONVERTERS))
    if rng.random() < 0.7:
        node.ClearField("attribute")


def _change_weight(model, node, rng):
    weight = numpy_helper.from_array(_array(rng), f"new{len(model.graph.initializer)}")
    model.graph.initializer.append(weight)
    at = rng.randrange(max(len(node.input), 1))
    node.input[at : at + 1] = [weight.name]


def _change_input(model, node, rng):
    for value in rng.sample(list(model.graph.input), min(len(model.graph.input), 1)):
        declared = value.type.tensor_type
        match rng.randrange(4):
            case 0:
                declared.elem_type = rng.randrange(18)
            case 1:
                declared.shape.dim.add().dim_value = rng.choice(_INTEGERS)
            case 2:
                del declared.shape.dim[rng.randrange(len(declared.shape.dim) + 1) :]
            case _ if declared.shape.dim:
                size = rng.choice([{"dim_param": rng.choice("BN?")}, {"dim_value": rng.choice(_INTEGERS)}])
                rng.choice(declared.shape.dim).CopyFrom(onnx.TensorShapeProto.Dimension(**size))


def _change_opset(model, node, rng):
    model.opset_import[0].version = rng.randrange(5, 31)


def mutated_model(model, rng):
    changes = [_change_attribute, _change_weight, _change_input] * 2
    changes += [_change_operands, _change_operator, _change_opset]
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        rng.choice(changes)(model, rng.choice(model.graph.node), rng)
    return model
