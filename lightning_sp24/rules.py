"""The rules that choose which entries of a matrix are kept."""

from enum import IntEnum

from lightning_sp24.errors import check_choice


class Rule(IntEnum):
    """How a 4x4 tile is pruned. The values are those of `Sp24Rule` in `csrc/api.h`."""

    OPTIMAL = 1
    ROWWISE_ABS = 2
    ROWWISE_SIGNED = 3
    GREEDY_ABS = 4
    GREEDY_SIGNED = 5
    CAUSAL = 6

    @property
    def transposable(self) -> bool:
        """Whether columns are 2:4 as well as rows."""
        return self not in (Rule.ROWWISE_ABS, Rule.ROWWISE_SIGNED)

    @property
    def signed(self) -> bool:
        """Whether entries are ranked by value rather than by magnitude."""
        return self in (Rule.ROWWISE_SIGNED, Rule.GREEDY_SIGNED, Rule.CAUSAL)


_ALGOS = {
    "optimal": Rule.OPTIMAL,
    "largest_abs_values_greedy": Rule.GREEDY_ABS,
    "largest_values_greedy": Rule.GREEDY_SIGNED,
    "": Rule.GREEDY_SIGNED,
    "causal1122": Rule.CAUSAL,
    "largest_abs_notranspose": Rule.ROWWISE_ABS,
    "largest_notranspose": Rule.ROWWISE_SIGNED,
}
_PATTERNS = {"transposable": Rule.OPTIMAL, "rowwise": Rule.ROWWISE_ABS}


def rule_for_algo(algo: str) -> Rule:
    check_choice("algo", algo, _ALGOS)
    return _ALGOS[algo]


def rule_for_pattern(pattern: str) -> Rule:
    check_choice("pattern", pattern, _PATTERNS)
    return _PATTERNS[pattern]
