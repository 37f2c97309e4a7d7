"""Compiling generated Triton source for a GPU that need not be present.

Triton's stages are run one by one rather than through `triton.compile`. That skips its disk cache, which ours
replaces, and lets Turing's plan be made as Ampere's. It ties this module to the supported releases.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import io
import linecache
import re
import tempfile
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from tensorkiln.backends.code import Binary, Source, digest
from tensorkiln.backends.cuda.toolchain.installation import find_ptxas, ptxas_release, triton_version
from tensorkiln.backends.cuda.toolchain.pdl_hoist import hoisted
from tensorkiln.backends.cuda.toolchain.ptx_extensions import check_parameters, expanded
from tensorkiln.backends.cuda.toolchain.ptxas_workarounds import repaired
from tensorkiln.backends.cuda.toolchain.wgmma_hazards import check_accumulators

ENTRY = "kernel"
SCRATCH_OPTION = "scratch_bytes"
"""Among a source's options, how much scratch memory each CTA is given."""
GLUON_OPTION = "gluon"
"""Among a source's options, whether it is in Triton's Gluon dialect."""
WEIGHTS_OPTION = "weights"
"""Among them, a bit for each parameter that points to constants. With it, work is moved above the kernel's wait."""
_TURING, _AMPERE, _HOPPER = 75, 80, 90
_TMEM_COLUMNS = 512
_THREADS = re.compile(r"\.reqntid (\d+)")
_COMPLAINT = re.compile(r"^ptxas .*?(error|fatal) *: (.+)", re.MULTILINE)


@dataclass(frozen=True)
class Compiled:
    ptx: str
    cubin: bytes
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class TritonToolchain:
    capability: int
    most_shared_bytes: int

    def compile(self, source: Source) -> Binary:
        compiled = compile_triton(source, self.capability)
        if compiled.shared_bytes > self.most_shared_bytes:
            raise RuntimeError(f"it needs {compiled.shared_bytes} bytes of shared memory, of {self.most_shared_bytes}")
        return Binary(compiled.cubin, compiled.threads, compiled.shared_bytes)


@functools.cache
def _toolchain_id() -> str:
    return digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def compiler_id(capability: int) -> str:
    """Differs whenever the same source could compile differently."""
    major, minor = ptxas_release(capability)
    return f"triton {triton_version()} and ptxas {major}.{minor} for sm_{capability}, {_toolchain_id()}"


def define_kernel(text: str, names: dict[str, Any]) -> Any:
    """Run the source with these globals, in such a way that Triton can read its text back."""
    file_name = f"<tensorkiln kernel {hash(text):x}>"
    linecache.cache[file_name] = (len(text), None, text.splitlines(keepends=True), file_name)
    namespace = {"__name__": __name__, **names}
    exec(compile(text, file_name, "exec", dont_inherit=True), namespace)
    return namespace[ENTRY]


def _loop_carries(
    _generator: Any, loop: ast.For | ast.While, live: dict[str, Any], ignore: Container[str] = ()
) -> tuple[list[str], list[Any], list[Any]]:
    """The names, handles and types of the live variables that a loop assigns to.

    Triton finds them by generating the body and erasing it, so it would generate an inner loop four or eight times.
    """
    from triton.compiler.code_generator import _is_triton_value, flatten_values_to_ir

    assigned = {own.id for own in ast.walk(loop) if isinstance(own, ast.Name) and isinstance(own.ctx, ast.Store)}
    names = [name for name in live if name in assigned and name not in ignore and _is_triton_value(live[name])]
    return names, flatten_values_to_ir([live[name] for name in names]), [live[name].type for name in names]


@functools.cache
def _ptxas_tool(capability: int) -> Any:
    import triton

    return triton.knobs.NvidiaTool.from_path(find_ptxas(capability))


def compile_triton(source: Source, capability: int) -> Compiled:
    import triton  # Only workers pay for loading Triton.
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget, Language
    from triton.backends.nvidia import compiler as nvidia
    from triton.compiler.code_generator import CodeGenerator
    from triton.experimental.gluon._runtime import GluonASTSource
    from triton.language.extra import cuda, libdevice
    from triton.runtime.errors import PTXASError

    from tensorkiln.backends.cuda.toolchain import gluon_dialect

    # Line information would put paths and times into the cubin.
    triton.knobs.compilation.disable_line_info = True
    # The one that the cache's keys and the engine's least driver were worked out for.
    nvidia.get_ptxas = _ptxas_tool
    CodeGenerator._find_carries = _loop_carries
    settings = dict(source.options)
    scratch_bytes, is_gluon = settings.pop(SCRATCH_OPTION, 0), settings.pop(GLUON_OPTION, False)
    weight_bits = settings.pop(WEIGHTS_OPTION, None)
    names = {"jit": triton.jit, "tl": triton.language, "libdevice": libdevice}
    names["gdc_launch_dependents"] = cuda.gdc_launch_dependents
    function = define_kernel(source.text, names | gluon_dialect.NAMES if is_gluon else names)
    signature = dict(function.fn.__annotations__)
    # Without this promise, loads are neither vectorised nor pipelined.
    aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(signature.values()) if kind[0] == "*"}
    context, metadata = ir.context(), dict[str, Any]()

    def stages_for(architecture: int) -> tuple[Any, Any, dict[str, Any]]:
        backend = nvidia.CUDABackend(GPUTarget("cuda", architecture, 32))
        options = backend.parse_options({**settings, "sanitize_overflow": False, "enable_fp_fusion": True})
        stages: dict[str, Any] = {}
        backend.add_stages(stages, options, Language.GLUON if is_gluon else Language.TRITON)
        return backend, options, stages

    # Triton gives Turing no tensor cores, but still lowers Ampere's plan, relabelled, to Turing's instructions.
    relabel = capability == _TURING and "tl.dot" in source.text
    backend, options, stages = stages_for(_AMPERE if relabel else capability)
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = (GluonASTSource if is_gluon else triton.compiler.ASTSource)(function, signature, {}, aligned).make_ir(
        backend.target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    module = stages["ttgir"](module if is_gluon else stages["ttir"](module, metadata), metadata)
    if relabel:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.ttgir")
            path.write_text(str(module).replace("versionMinor = 0", "versionMinor = 1").replace("cuda:80", "cuda:75"))
            module = ir.parse_mlir_module(str(path), context)
        module.context = context
        _, _, stages = stages_for(capability)
    # From 3.7 on, Triton fences each step between cp.async and the MMA, which tcgen05 needs. Under wgmma it costs short
    # kernels up to 5%, so those without TMA keep the fences of 3.6, which still cover stores to shared memory.
    skipped = mock.patch.object(nvidia.nvidia.passes.ttnvgpuir, "add_proxy_fence_insertion")
    has_only_cp_async = capability == _HOPPER and not is_gluon and not scratch_bytes
    with gluon_dialect.element_offsets(), skipped if has_only_cp_async else contextlib.nullcontext():
        llvm_ir = stages["llir"](module, metadata)
    if (columns := metadata["tmem_size"] or 0) > _TMEM_COLUMNS:
        raise RuntimeError(f"it needs {columns} columns of tensor memory, of {_TMEM_COLUMNS}")
    ptx, shared_bytes = expanded(stages["ptx"](llvm_ir, metadata), metadata["shared"])
    check_parameters(ptx, signature.values())
    ptx = repaired(ptx, ptxas_release(capability))
    if weight_bits is not None:
        pointers = {place for (place,) in aligned}
        weights = {place for place in pointers if weight_bits >> place & 1}
        ptx = hoisted(ptx, weights, pointers - weights)
    if metadata["global_scratch_size"] > scratch_bytes or metadata["profile_scratch_size"]:
        raise RuntimeError("it needs more scratch memory than it is given")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            cubin = stages["cubin"](ptx, metadata)
    except PTXASError as error:
        if complaint := _COMPLAINT.search(str(error)):  # Triton's own message ends with the command, not the cause.
            error.error_message = f"ptxas: {complaint[2]}"
            if complaint[1] == "error":  # It is the code, not a full disk, so the failure may be cached.
                error.__context__ = None
        raise
    if "wgmma" in ptx:
        check_accumulators(cubin)
    return Compiled(ptx, cubin, int(_THREADS.findall(ptx)[0]), shared_bytes)
