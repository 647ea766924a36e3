import pytest

from lightning_sp24.conversion.selection import Selection
from tests import models


@pytest.mark.parametrize(
    ("layers", "exclude", "named"),
    [
        ("auto", None, []),
        (["mlp", "all"], None, []),
        ("*", "0", ["2"]),
        ({"2": "weight", "mlp": "weight"}, None, ["2"]),
        (lambda name, layer: name == "0", None, ["0"]),
    ],
)
def test_a_decision_says_whether_the_user_named_the_layer(layers, exclude, named):
    decisions = Selection(layers, exclude).decide(models.mlp())
    assert [it.name for it in decisions if it.is_named] == named
