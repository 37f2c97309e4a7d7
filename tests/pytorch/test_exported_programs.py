"""Building from an `ExportedProgram` and from a .pt2 file."""

import numpy as np
import pytest
from click.testing import CliRunner

import tensorkiln as tk
from tensorkiln.cli import command
from tests.support import targets

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.usefixtures("lasting_compilers")


class Masked(torch.nn.Linear):
    def forward(self, x, gain, *, mask):
        return {"logits": super().forward(x) * mask * gain}


class ByParity(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] % 2 == 0 else x - 1


def test_a_file_is_built_for_the_range_that_it_was_exported_with(tmp_path, caplog):
    caplog.set_level("WARNING", "tensorkiln")
    module, batch = Masked(4, 3).eval(), {0: torch.export.Dim("batch", max=16)}
    dynamic = {"x": batch, "gain": None, "mask": batch}
    program = torch.export.export(module, (torch.ones(2, 4), 2), {"mask": torch.ones(2, 1)}, dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "m.pt2")
    (tmp_path / "engine").write_text("an earlier one")
    arguments = ["build", str(tmp_path / "m.pt2"), "-o", str(tmp_path / "engine"), "--device", "cpu", "-O0"]
    assert CliRunner().invoke(command, arguments).exception is None
    engine = tk.load(tmp_path / "engine")
    for size in (1, 16):
        x, mask = torch.randn(size, 4), torch.randn(size, 1)
        wanted = module(x, 2, mask=mask)["logits"].detach()
        np.testing.assert_allclose(engine.run({"x": x, "mask": mask})["logits"], wanted, atol=1e-5)
    shown = CliRunner().invoke(command, ["inspect", str(tmp_path / "m.pt2")]).output
    assert "1  aten.linear.default" in shown
    assert shown.endswith(f"tensorkiln build {tmp_path / 'm.pt2'}\n")
    verification = tk.verify(tmp_path / "m.pt2", engine)
    assert verification.passed
    assert verification.reference.startswith("PyTorch")
    program.state_dict["bias"].data += 1
    assert not tk.verify(program, engine).passed
    with pytest.raises(tk.BuildError, match="exported for 0 to 16"):
        tk.build(program, shapes={"x": (17, 4)})


def test_a_programs_guards_hold_in_the_engine():
    program = torch.export.export(ByParity(), (torch.ones(4),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    with pytest.raises(tk.BuildError, match="Say which sizes"):
        tk.build(program)
    assert tk.inspect(program)["build_options"] == {"shapes": {"x": (4,)}}
    engine = targets.build_on("cpu", program, shapes=[(1,), (4,), (8,)])
    assert engine.run({"x": torch.ones(6)})["output"].tolist() == [2] * 6
    with pytest.raises(tk.InputError, match="% 2 == 0"):
        engine.run({"x": torch.ones(3)})


def test_a_file_that_is_no_program(tmp_path):
    with pytest.raises(tk.ModelError, match="no such file"):
        tk.build(tmp_path / "m.pt2")
    (tmp_path / "m.pt2").write_text("text")
    with pytest.raises(tk.ModelError, match=r"torch can't load .*torch\.export\.save"):
        tk.build(tmp_path / "m.pt2")
    with pytest.raises(tk.ModelError, match="torch can't load"):
        tk.verify(tmp_path / "m.pt2")
