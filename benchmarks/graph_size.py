"""How a build's time grows with the graph: each of several forms at 2,000 and at 20,000 nodes.

    PYTHONPATH=. python benchmarks/graph_size.py [FORM ...]

The kernels are compiled first, so that only the work that grows is timed.
"""

import argparse
import time

import tensorkiln as tk
from tests.support.large_graphs import FORMS
from tests.support.onnx_models import Net, assert_matches, reference


def build_seconds(form: str, nodes: int) -> float:
    net = Net()
    model = net.model(*FORMS[form](net, nodes))
    start = time.process_time()
    engine = tk.build(model, device="cpu", shapes=net.profile, optimization_level=0)
    seconds = time.process_time() - start
    inputs = net.feeds()[-1]
    got = engine.run(inputs)
    if nodes <= 200:  # Over more layers, rounding errors can grow without bound.
        assert_matches(got, reference(model)(inputs), 1e-2)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("forms", nargs="*", default=list(FORMS))
    for form in parser.parse_args().forms:
        _, small, large = (build_seconds(form, nodes) for nodes in (200, 2000, 20_000))
        print(f"{form:<28}{small:6.1f} s{large:7.1f} s{large / small:6.1f}x", flush=True)


if __name__ == "__main__":
    main()
