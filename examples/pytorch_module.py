"""A PyTorch module on an engine, in both ways. It needs tensorkiln's `torch` extra.

python examples/pytorch_module.py
"""

import torch

import tensorkiln as tk


class Tagger(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = torch.nn.Embedding(1000, 64)
        self.tags = torch.nn.Linear(64, 5)

    def forward(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"scores": self.tags(self.words(ids)).softmax(-1)}


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Tagger().eval().to(device)
    short, long = (torch.randint(1000, (length,), device=device) for length in (7, 12))

    def report(title: str, scores: torch.Tensor, ids: torch.Tensor) -> None:
        error = (scores - model(ids)["scores"]).abs().max()
        print(f"{title}, {len(ids)} words on {scores.device}: differs from eager by {error:.0e}")

    compiled = torch.compile(model, backend="tensorkiln", dynamic=True)
    for ids in (short, long):
        report("torch.compile", compiled(ids)["scores"], ids)

    engine = tk.build(model, example_inputs=short, device=device, shapes={"ids": [(1,), (16,), (128,)]})
    report("tk.build", torch.from_dlpack(engine.run({"ids": long})["scores"]), long)


if __name__ == "__main__":
    main()
