"""Matrices of awkward shapes, layouts and values."""

import torch
from hypothesis import strategies as st

HALF_DTYPES = (torch.bfloat16, torch.float16)
LAYOUTS = ("contiguous", "transposed", "offset", "strided", "padded")
FINITE_KINDS = ("normal", "ties", "wide", "tiny")


def lay_out(matrix, layout):
    """The same values, stored another way."""
    rows, cols = matrix.shape
    storage = {
        "contiguous": lambda: matrix.new_empty(rows, cols),
        "transposed": lambda: matrix.new_empty(cols, rows).t(),
        "offset": lambda: matrix.new_empty(rows * cols + 1)[1:].view(rows, cols),
        "strided": lambda: matrix.new_empty(2 * rows, 3 * cols)[::2, ::3],
        # The padding is NaN, so a kernel that reads it gives itself away.
        "padded": lambda: matrix.new_full((rows, cols + 8 - cols % 8), torch.nan)[:, :cols],
    }[layout]()
    return storage.copy_(matrix)


def fill(rows, cols, kind, seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(rows, cols, generator=generator)
    dice = torch.rand(rows, cols, generator=generator)
    if kind == "ties":
        return values.round()
    if kind == "wide":
        return values * 2 ** (36 * dice - 24)
    if kind == "tiny":
        return values * 2 ** (-110 - 38 * dice)
    if kind == "non-finite":
        for threshold, special in ((0.09, torch.nan), (0.06, torch.inf), (0.03, -torch.inf)):
            values[dice < threshold] = special
    return values


@st.composite
def matrices(draw, device, largest=140, dtypes=(torch.float32, *HALF_DTYPES), kinds=None):
    rows, cols = draw(sizes(largest)), draw(sizes(largest))
    kind = draw(st.sampled_from(kinds or (*FINITE_KINDS, "non-finite")))
    values = fill(rows, cols, kind, draw(st.integers(0, 1000)))
    return lay_out(values.to(device, draw(st.sampled_from(dtypes))), draw(st.sampled_from(LAYOUTS)))


def sizes(largest):
    return st.integers(1, largest) | st.integers(1, largest // 8).map(lambda n: 8 * n)
