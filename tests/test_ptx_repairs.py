"""Rewriting PTX that ptxas gets wrong. On a card, `test_chains.py` has a kernel that needs this."""

from tensorkiln.backends.cuda.ptx_repairs import repaired


def test_pairs_of_small_integers_are_added_a_half_at_a_time():
    floats = "\tadd.rn.f16x2 \t%r4, %r1, %r2;\n"
    first, second = repaired("\tadd.s16x2 \t%r3, %r1, 255;\n" + floats).splitlines(keepends=True)
    assert second == floats
    assert "x2" not in first
    assert first.index("pair, %r1;") < first.index("pair, 255;") < first.index("add.s16 high0, high0, high1;")
    assert first.endswith("mov.b32 %r3, {low0, high0}; }\n")
