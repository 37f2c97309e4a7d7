"""The cases that every back end must get right. A case adds nodes to a Net and returns its outputs."""

from dataclasses import dataclass

from tests.support.onnx_models import Net

CASES = {}


@dataclass(frozen=True)
class Case:
    function: object
    opset: int
    halves: bool
    """Whether it is also built in FP16, BF16 and TF32, and for older GPUs."""

    def make(self):
        net = Net(self.opset)
        outputs = self.function(net)
        return net, net.model(*([outputs] if isinstance(outputs, str) else outputs))


def case(opset=19, *, halves=False):
    def register(function):
        CASES[function.__name__] = Case(function, opset, halves)
        return function

    return register
