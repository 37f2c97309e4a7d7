"""The library as it is installed, and the checks on its source."""

import re
from pathlib import Path

import onnx

from tests.cpp.building import BUILD, ROOT, call, installed, json_option, require
from tests.support import targets
from tests.support.onnx_models import Net

CPP = ROOT / "cpp"

PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(user LANGUAGES C)
find_package(tensorkiln 0.1 REQUIRED)
add_executable(user user.c)
set_target_properties(user PROPERTIES C_STANDARD 99 COMPILE_OPTIONS "-Wall;-Wpedantic;-Werror")
target_link_libraries(user PRIVATE tensorkiln::tensorkiln)
"""
PROGRAM = """
#include <stdio.h>
#include <tensorkiln.h>

int main(int count, char** arguments) {
    tk_engine* engine = NULL;
    tk_context* context = NULL;
    int wrong = tk_engine_load(NULL, NULL, 0, &engine) + tk_engine_load(arguments[1], NULL, -1, &engine);
    wrong += tk_engine_load(arguments[1], NULL, 0, NULL) + tk_engine_load_bytes(NULL, 9, NULL, 0, &engine);
    wrong += tk_context_create(NULL, &context) + tk_context_run(NULL);
    if (tk_engine_load(arguments[count - 1], "cpu", 1, &engine) || tk_context_create(engine, &context)) return 1;
    wrong += tk_engine_tensor(engine, -1, NULL) + tk_engine_range(engine, 1, 0, NULL, NULL);
    tk_engine_free(engine);
    wrong += tk_context_set_shape(context, 0, 4, NULL) + tk_context_set_address(context, 2, NULL);
    tk_context_free(context);
    printf("%d refused; the last: %s\\n", wrong / TK_ERROR_INPUT, tk_last_error());
    if (tk_engine_load(arguments[1], "cpu", 1, &engine) || tk_engine_metadata(engine, "absent")) return 1;
    puts(tk_engine_metadata(engine, "names"));
    tk_engine_free(engine);
    return 0;
}
"""


def test_a_c_program_finds_it_through_cmake(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "user.c").write_text(PROGRAM)
    call("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={installed()}")
    call("cmake", "--build", tmp_path / "build")
    net = Net()
    onnx.helper.set_model_props(model := net.model(net.Relu(net.input(2))), {"names": "cat, dog"})
    targets.build_on("cpu", model).save(tmp_path / "engine")
    printed = call(tmp_path / "build" / "user", tmp_path / "engine", ROOT / "tests/data/formats/version-1-avx2.zip")
    assert printed == "10 refused; the last: There is no tensor 2: the engine has 2, numbered from 0.\ncat, dog\n"
    assert (installed() / "include" / "NvInfer.h").exists()


def test_a_tensorrt_project_links_by_tensorrts_names(tmp_path):
    folder, program = installed() / "tensorrt-8", tmp_path / "user"
    (source := tmp_path / "user.c").write_text(
        "#include <NvInferVersion.h>\n#include <stdio.h>\n#include <tensorkiln.h>\n"
        'int main(void) { printf("%d.%d%s", NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR, tk_last_error()); }\n'
    )
    names = ["-lnvinfer", "-lnvinfer_plugin", "-lnvonnxparser", "-lnvparsers"]
    call("cc", source, f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib", *names, "-o", program)
    assert call(program) == "8.6"
    assert "nvinfer" not in call("readelf", "-d", program)
    assert not [*installed().glob("lib/libnv*"), *folder.glob("lib/libnv*.so.*")], "these would shadow NVIDIA's"


def test_it_is_small_exports_only_its_c_functions_and_needs_only_the_c_library():
    library = installed() / "lib" / "libtensorkiln.so"
    assert library.stat().st_size < 2_000_000
    declared = re.findall(
        r"^TK_API [^(]*?(\w+)\(", "".join(map(Path.read_text, CPP.glob("include/**/*.h"))), re.MULTILINE
    )
    assert sorted(call("nm", "-D", "--defined-only", "-j", library).split()) == sorted(declared)
    needed = re.findall(r"NEEDED.*\[([a-z]+)", call("readelf", "-d", library))
    assert set(needed) <= {"libc", "libm", "libdl", "libpthread", "ld"}


def test_the_source_is_formatted():
    require("clang-format")
    files = [
        path
        for folder in (CPP, ROOT / "tests/cpp")
        for path in folder.rglob("*.[ch]*")
        if path.suffix in (".h", ".hpp", ".cpp")
    ]
    assert not call("clang-format", "--dry-run", "--Werror", *files)


def test_the_source_passes_clang_tidy():
    """As one file, so that the standard headers are read once."""
    require("clang-tidy")
    json_option()
    sources = [path for path in CPP.glob("src/*.cpp") if "windows" not in path.name] + [*CPP.glob("include/Nv*.h")]
    (whole := BUILD / "whole.cpp").write_text("".join(f'#include "{path}"  // NOLINT\n' for path in sorted(sources)))
    flags = ["-std=c++17", "-I", CPP / "include", "-isystem", BUILD / "json"]
    assert not call("clang-tidy", "--quiet", f"--config-file={CPP / '.clang-tidy'}", whole, "--", *flags)
