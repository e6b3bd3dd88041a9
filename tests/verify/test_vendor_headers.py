"""Our declarations of cuBLASLt, cuDNN, NVML, NCCL and hipBLASLt, against the vendors' headers if found."""

import os
import re
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "src"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"
ROCM = Path(os.environ.get("ROCM_PATH", "/opt/rocm")) / "include"
BLASLT = SOURCES / "backend/gpu/module/blaslt_api.h"
BLASLT_PREFIXES = {"cublas": "cublasLt", "hipblaslt": "hipblasLt"}

# Handles are void* to us and enums are int, so arguments are compared by their size and by being pointers.
SAME_CALL = """
#include <type_traits>
template <class A, class B>
constexpr bool alike = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;
template <>
constexpr bool alike<void, void> = true;
template <class R, class... A, class S, class... B>
constexpr bool same_call(R (*)(A...), S (*)(B...)) { return alike<R, S> && (alike<A, B> && ...); }
"""

LAYOUTS = {
    "cublas": [
        "sizeof(Suggestion) == sizeof(cublasLtMatmulHeuristicResult_t)",
        "sizeof(Algorithm) == sizeof(cublasLtMatmulAlgo_t)",
        "offsetof(Suggestion, algorithm) == offsetof(cublasLtMatmulHeuristicResult_t, algo)",
    ],
    "hipblaslt": [
        "sizeof(Suggestion) >= sizeof(hipblasLtMatmulHeuristicResult_t)",
        "sizeof(Algorithm) >= sizeof(hipblasLtMatmulAlgo_t)",
        "offsetof(Suggestion, algorithm) == offsetof(hipblasLtMatmulHeuristicResult_t, algo)",
    ],
    "cudnn": [],
    "nccl": ["sizeof(UniqueId) == sizeof(ncclUniqueId)"],
    "nvml": [
        "sizeof(Memory) == sizeof(nvmlMemory_v2_t)",
        "offsetof(Memory, reserved) == offsetof(nvmlMemory_v2_t, reserved)",
        "offsetof(Memory, used) == offsetof(nvmlMemory_v2_t, used)",
        "sizeof(Utilization) == sizeof(nvmlUtilization_t)",
        "offsetof(Utilization, gpu) == offsetof(nvmlUtilization_t, gpu)",
    ],
}


@pytest.mark.parametrize(
    ("library", "header"),
    [
        ("cublas", "cublasLt.h"),
        ("cudnn", "cudnn.h"),
        ("nvml", "nvml.h"),
        ("nccl", "nccl.h"),
        ("hipblaslt", "hipblaslt/hipblaslt.h"),
    ],
)
def test_declarations_match(library, header):
    folders = (TOOLKIT, ROCM, Path("/usr/include"), *Path("/usr/include").glob("*-linux-gnu"))
    if not any((folder / header).exists() for folder in folders):
        pytest.skip(f"no {header}: set CUDA_HOME or ROCM_PATH")
    (ours,) = SOURCES.glob(f"backend/gpu/*/{library}_api.h")
    text = ours.read_text()
    constants = re.findall(r"constexpr int (\w+) = \d+; +// (\w+)$", text, re.MULTILINE)
    functions = re.findall(r'\(\*(\w+)\)\([^;]*=\s*library\["(\w+)"\];', text)
    assert len(constants) == text.count("constexpr") > 0
    assert len(functions) == text.count('library["') > 0

    claims = [
        *LAYOUTS[library],
        *(f"{name} == {theirs}" for name, theirs in constants),
        *(f"same_call(decltype(Api::{name})(), &{theirs})" for name, theirs in functions),
    ]
    program = f'#include <{header}>\n#include "{ours}"\n{SAME_CALL}\n'
    if prefix := BLASLT_PREFIXES.get(library):
        shared = re.findall(r'\(\*(\w+)\)\([^;]*=\s*find\("(\w+)"\);', BLASLT.read_text())
        assert len(shared) == BLASLT.read_text().count('find("') > 0
        claims += [f"same_call(decltype(lt::Api::{name})(), &{prefix}{theirs})" for name, theirs in shared]
        program += f'#include "{BLASLT}"\nnamespace lt = temper::gpu::blaslt;\n'
        program += "using lt::Algorithm, lt::Suggestion;\n"
    program += f"using namespace {re.findall(r'^namespace (.+) ', text, re.MULTILINE)[0]};\n"
    program += "".join(f"static_assert({claim});\n" for claim in claims)
    command = ["c++", "-std=c++20", "-fsyntax-only", "-w", "-D__HIP_PLATFORM_AMD__"]
    command += [f"-I{SOURCES}", f"-I{TOOLKIT}", f"-I{ROCM}", "-xc++", "-"]
    done = subprocess.run(command, input=program, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
