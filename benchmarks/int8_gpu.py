"""ResNet-50 and BERT-base in INT8 or FP8 on a GPU, against our own FP16 engines.

Needs torch, torchvision and transformers. The weights and the calibration data are random. At each model's least
batch, a CPU engine is also built from the same calibration cache, to show how closely the two agree.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import networks
import resnet50_gpu
import tensorkiln as tk
from gpu_timing import bound, median_ms, relative_error
from networks import Inputs

TOLERANCES = {"fp16": 1e-2, "int8": 0.15, "fp8": 0.3}
CALIBRATION_SAMPLES = 32


def resnet50(path: Path) -> tuple[torch.nn.Module, Inputs]:
    network = resnet50_gpu.random_resnet50()
    resnet50_gpu.export(network, path)
    return network, lambda batch: {"x": torch.randn(batch, 3, 224, 224, device="cuda")}


def bert(path: Path) -> tuple[torch.nn.Module, Inputs]:
    return networks.export(networks.MODELS["bert"], path), networks.text


MODELS = {"resnet50": (resnet50, (1, 8, 128)), "bert": (bert, (1, 128))}


def on_host(inputs: dict[str, torch.Tensor]) -> dict[str, object]:
    return {name: tensor.cpu().numpy() for name, tensor in inputs.items()}


def report(name: str, folder: Path, options: argparse.Namespace) -> None:
    (export, batches), path, cache = MODELS[name], folder / f"{name}.onnx", folder / f"{name}.cache"
    network, make_inputs = export(path)
    for batch in options.batches or batches:
        inputs, title = make_inputs(batch), f"{name}, batch {batch}"
        settings = {"shapes": {key: tuple(tensor.shape) for key, tensor in inputs.items()}}
        engines = {"fp16": tk.build(path, device="cuda", precision="fp16", **settings)}
        settings["calibration_cache"] = cache
        for precision in options.precisions:
            data = (on_host(make_inputs(batch)) for _ in range(-(-CALIBRATION_SAMPLES // batch)))
            given = None if cache.exists() else data
            engines[precision] = tk.build(path, device="cuda", precision=precision, calibration=given, **settings)
        runners = {precision: bound(engine, inputs) for precision, engine in engines.items()}
        times, wanted = median_ms(runners), network(*inputs.values())
        for precision, (_, result) in runners.items():
            if not (error := relative_error(result, wanted)) <= TOLERANCES[precision]:
                raise SystemExit(f"{precision} is wrong for {title}: its relative error is {error:.1e}")
            line = f"{title:<22}{precision:<5}{times[precision]:7.3f} ms{times['fp16'] / times[precision]:6.2f}x"
            print(f"{line}   error {error:.1e}", *engines[precision].inspect()["notes"][:1], flush=True)
        if batch == min(options.batches or batches) and "int8" in engines:
            on_cpu = tk.build(path, device="cpu", precision="int8", optimization_level=0, **settings)
            (theirs,) = on_cpu.run(on_host(inputs)).values()
            difference = relative_error(runners["int8"][1].cpu(), torch.from_numpy(theirs))
            print(f"{title:<22}int8 differs from the CPU's by {difference:.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", type=int, nargs="+")
    parser.add_argument("--precisions", nargs="+", choices=("int8", "fp8"), default=["int8"])
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    print(torch.cuda.get_device_name())
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            report(name, Path(folder), options)


if __name__ == "__main__":
    main()
