"""The source calls things by their names. Ruff has no rule for either of these checks."""

import ast
from pathlib import Path

import lmbucket

VAGUE_NAMES = {"own", "found", "each"}
LITERALS = ast.Constant, ast.JoinedStr, ast.List, ast.Tuple


def problems(source):
    for node in ast.walk(ast.parse(source)):
        name = getattr(node, "id", None) or getattr(node, "arg", None) or ""
        if name.strip("_") in VAGUE_NAMES:
            yield f"{node.lineno}: say what `{name}` is"
        is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
        if is_product and isinstance(node.left, LITERALS) and is_a_condition(node.right):
            yield f"{node.lineno}: write an `if`, not a product with a condition"


def is_a_condition(node):
    is_bool_call = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "bool"
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    is_flag = getattr(node, "id", "").startswith(("is_", "has_"))
    return is_flag or is_bool_call or is_negation or isinstance(node, ast.Compare)


def test_the_check_finds_what_it_is_for():
    assert len(list(problems("[[own] * (n > 1) for each in f(found=1)]"))) == 4


def test_the_source_passes_it():
    sources = sorted(Path(lmbucket.__file__).parent.rglob("*.py"))
    assert [
        f"{path}:{text}" for path in sources for text in problems(path.read_text("utf-8"))
    ] == []
