"""What the tests of PyTorch's modules share."""

TREE = "infer Sequential\n  0\n  1\n    1.0\n    1.1"  # of a call of their `model` fixture


def calling(function):
    """Return a module, with no weights, whose `forward` is the function."""
    from torch import nn

    class Calling(nn.Module):
        def forward(self, x):
            return function(x)

    return Calling().eval()
