"""What conversion needs to know of the modules that `serving` has packed for inference."""

from torch import nn


class PackedModule(nn.Module):
    """A linear layer or a module of experts that holds only the packed form of its weights."""

    def unpack(self) -> None:
        """Give the module its dense weights and its original class back, in place."""
        raise NotImplementedError


class PackedMatrix(PackedModule):
    """One packed weight: that of a linear layer, or one stack of a module of experts."""
