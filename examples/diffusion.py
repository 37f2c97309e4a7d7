"""A diffusers pipeline, such as Stable Diffusion or SDXL, with its UNet and VAE decoder as engines.

It needs tensorkiln's `torch` extra, diffusers and transformers. The first run builds the engines, and later ones find
them in the cache.

python examples/diffusion.py stable-diffusion-v1-5/stable-diffusion-v1-5 "a kiln in the snow" --compare
"""

import argparse
import time

import diffusers
import numpy as np
import torch


def use_engines(pipeline: diffusers.DiffusionPipeline, **options: object) -> None:
    if hasattr(pipeline, "upcast_vae") and pipeline.vae.config.force_upcast:
        # SDXL's pipeline would cast its VAE to FP32 and back for each image, and new weights need a new engine.
        pipeline.vae.float().post_quant_conv.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    for module in (pipeline.unet, pipeline.vae.decoder):
        # A checkpoint may be mapped from its file, and torch's back end would have to watch that for changes.
        for weight in module.parameters():
            weight.data = weight.data.clone()
        module.compile(backend="tensorkiln", fullgraph=True, dynamic=False, options=options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a pipeline's folder, or its name on the Hugging Face hub")
    parser.add_argument("prompt")
    parser.add_argument("--output", default="image.png")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--level", type=int, default=3, help="the optimisation level")
    parser.add_argument("--compare", action="store_true", help="first draw the same image with eager torch")
    arguments = parser.parse_args()

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(arguments.model, dtype=dtype).to(device)
    pipeline.set_progress_bar_config(disable=True)

    def draw(title: str) -> np.ndarray:
        """Twice, as the first time builds or warms up."""
        for _ in range(2):
            started, noise = time.perf_counter(), torch.Generator().manual_seed(0)
            images = pipeline(
                arguments.prompt, num_inference_steps=arguments.steps, generator=noise, output_type="np"
            ).images
        print(f"{title}: {time.perf_counter() - started:.2f} s for {arguments.steps} steps on {device}")
        return images

    eager = draw("Eager torch") if arguments.compare else None
    use_engines(pipeline, optimization_level=arguments.level, progress=True)
    images = draw("Engines")
    if eager is not None:
        print(f"Their pixels differ by {255 * abs(images - eager).mean():.2g} of 255, on average")
    pipeline.numpy_to_pil(images)[0].save(arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
