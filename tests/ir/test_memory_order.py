"""Reductions are put in the order of memory only where strides are fixed."""

from tensorkiln.ir.memory_order import _by_stride
from tensorkiln.ir.sizes import Axis


def test_axes_are_sorted_by_fixed_strides_and_left_alone_with_varying_ones():
    term, row = Axis("term", 8), Axis("row", 5)
    axes, _ = _by_stride([term], term // 4 + term % 4 * 10)
    assert [axis.extent for axis in axes] == [4, 2]
    assert _by_stride([term], term // 4 + term % 4 * row) == ((term,), {})
