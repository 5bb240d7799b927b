"""What every back end's kernels are made of: matrices, the output, and the order of sums."""

from gemmsmith.tiles.forms import Form
from gemmsmith.tiles.matrix import Matrix
from gemmsmith.tiles.output import Edges, Output
from gemmsmith.tiles.sums import SUM_BLOCK, ordered_sum

__all__ = ["SUM_BLOCK", "Edges", "Form", "Matrix", "Output", "ordered_sum"]
