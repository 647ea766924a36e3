"""Imports point down the list in docs/architecture.md, and form no circle."""

import ast
import graphlib
from pathlib import Path

import lightning_sp24

PACKAGE = Path(lightning_sp24.__file__).parent
LAYERS = [
    {"__init__", "__main__", "_released"},
    {"callbacks"},
    {"cli", "compat", "huggingface"},
    {"recovery"},
    *({name} for name in ("training", "pruning", "serving", "distributed", "conversion")),
    *({name} for name in ("nn", "weights", "core", "tensor", "ops", "backends")),
]
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in {*PACKAGE.rglob("*.py"), *PACKAGE.glob("callbacks/*.py")}
}


def imports_of(module):
    """Those inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning_sp24"):
            source = node.module.partition(".")[2]
            for alias in node.names:
                inner = f"{source}.{alias.name}".lstrip(".")
                yield inner if inner in FILES else source or "__init__"


def depth(module):
    top = module.partition(".")[0]
    return next((index for index, names in enumerate(LAYERS) if top in names), len(LAYERS))


def test_no_import_points_upward():
    pairs = [(module, other) for module in FILES for other in imports_of(module)]
    assert len(pairs) > 500
    assert [(module, other) for module, other in pairs if depth(other) < depth(module)] == []


def test_no_imports_form_a_circle():
    order = graphlib.TopologicalSorter({module: set(imports_of(module)) for module in FILES})
    assert len(list(order.static_order())) == len(FILES)
