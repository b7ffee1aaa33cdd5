"""Puts a program's kernels and its launcher into one CUDA C file, which both nvcc and NVRTC build."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from texpr.codegen import c, loop
from texpr.codegen.buffers import FAULT, Buffer, Space, TensorMap
from texpr.codegen.loop import Function
from texpr.codegen.tile import WORKERS
from texpr.ir import index as ix
from texpr.ir.dtypes import BF16, F16, F32, F64, I32, I64, U8
from texpr.ir.index import Var
from texpr.targets.cuda.bulk_library import HOST_FUNCTIONS, TENSOR_MAP, bulk_library, for_consumers
from texpr.targets.cuda.dependent import DEPENDENT_FUNCTIONS, DEPENDENT_HOST_FUNCTIONS, DEPENDENT_LAUNCH
from texpr.targets.cuda.fast_math import FAST_FUNCTIONS
from texpr.targets.cuda.integer_mma import integer_library
from texpr.targets.cuda.library import FUNCTION, library
from texpr.targets.cuda.lower import BLOCK_ID, SHARED, THREAD_ID
from texpr.targets.cuda.machine import Gpu, architecture_flag
from texpr.targets.cuda.spread_calls import SPREAD_FUNCTIONS

_SAME = "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p pow sin cos tan sinh cosh tanh erf cbrt hypot floor ceil trunc"
_MATH = {
    **{name: name for name in [*_SAME.split(), "copysign", "fmod", "fma"]},
    **{f"arc{name}": f"a{name}" for name in ["sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"]},
    **{"abs": "fabs", "round": "rint"},
}
_RESERVED = """half half2 shared mailbox queue dims buffers min max uint2 uint4 threadIdx blockIdx blockDim gridDim
warpSize multiprocessors consumers CUtensorMap MapShape"""

_NCCL = c.Collectives(
    header="nccl.h",
    communicator="ncclComm_t",
    calls={
        "reduce": "ncclAllReduce({source}, {target}, {count}, {dtype}, {combine}, {communicator}, queue)",
        "gather": "ncclAllGather({source}, {target}, {count}, {dtype}, {communicator}, queue)",
        "broadcast": "ncclBroadcast({source}, {target}, {count}, {dtype}, {peer}, {communicator}, queue)",
        "send": "ncclSend({source}, {count}, {dtype}, {peer}, {communicator}, queue)",
        "recv": "ncclRecv({target}, {count}, {dtype}, {peer}, {communicator}, queue)",
    },
    reductions={"sum": "ncclSum", "prod": "ncclProd", "min": "ncclMin", "max": "ncclMax"},
    dtypes={U8: "ncclUint8", I32: "ncclInt32", I64: "ncclInt64", F32: "ncclFloat32", F64: "ncclFloat64"},
)


def _device_functions(arch: int, threads: int = 1) -> dict[str, str]:
    """Returns the text of every function that a kernel may call, by name, with callees first."""
    texts = FAST_FUNCTIONS | SPREAD_FUNCTIONS | library(arch, threads) | integer_library(arch)
    return texts | bulk_library() | DEPENDENT_FUNCTIONS


_DIALECT = c.Dialect(
    narrow_floats={
        F16: ("__half", "__float2half_rn", "__half2float"),
        BF16: ("__nv_bfloat16", "__float2bfloat16_rn", "__bfloat162float"),
    },
    math={op: f"{name}f" for op, name in _MATH.items()} | {op: op for op in FAST_FUNCTIONS} | {"any": "any_in_warp"},
    double_math=_MATH,
    reserved=(*_RESERVED.split(), *_device_functions(80), *HOST_FUNCTIONS, *DEPENDENT_HOST_FUNCTIONS),
    device_function=FUNCTION,
    launch="{maps}{kernel}<<<{tasks}, {threads}, {local_bytes}, queue>>>({arguments});",
    collectives=_NCCL,
)

_INTEGERS = {"8": "char", "16": "short", "32": "int", "64": "long long"}
_HEAD = [
    "#ifdef __CUDACC_RTC__  // NVRTC has no standard headers",
    *(f"typedef signed {word} int{bits}_t; typedef unsigned {word} uint{bits}_t;" for bits, word in _INTEGERS.items()),
    "#define INFINITY __int_as_float(0x7f800000)",
    "#define NAN __int_as_float(0x7fc00000)",
    "#else",
    *(f"#include <{header}>" for header in ("cuda_runtime.h", "math.h", "stdint.h")),
    "#endif",
]
_CALLED = re.compile(r"\b(\w+)[<(]")
_NO_OPT_IN = 40 << 10  # 48 KiB, less what is static


class _Printer(c.FunctionPrinter):
    def declaration(self, parameter: Buffer | Var) -> str:
        if isinstance(parameter, TensorMap):
            return f"const __grid_constant__ CUtensorMap {self.name(parameter)}"
        if self.function.kind == "host" or not isinstance(parameter, Buffer) or parameter.local:
            return super().declaration(parameter)
        read, written = parameter in self.function.read, parameter in self.function.written
        # Threads may pass data to each other through a buffer that is both read and written.
        is_shared = (read and written) or parameter is FAULT
        # `const __restrict__` makes loads ld.global.nc, which ptxas moves across the wait for earlier kernels.
        alone = " __restrict__" * (not is_shared and (written or parameter not in self.function.unsettled))
        return f"{'const ' * (not written)}{self.unit.type(parameter.dtype)}*{alone} {self.name(parameter)}"

    def array(self, array: Buffer) -> str:
        if array.space is Space.CLUSTER:
            return f"__shared__ {super().array(array)}"
        return "__align__(16) " * (array.size is not ix.ONE) + super().array(array)

    def launch_template(self, step: loop.Launch) -> str:
        return DEPENDENT_LAUNCH if self.unit.functions[step.kernel].unsettled else super().launch_template(step)

    def launch_words(self, step: loop.Launch) -> dict[str, str]:
        words, lines = super().launch_words(step), []
        for view in step.maps:
            name, size = self.name(view), view.dtype.size
            axes = view.shape[::-1], [stride * size for stride in view.strides[-2::-1]]
            sizes, strides = (", ".join(_unsigned(self.index(x)) for x in own) for own in axes)
            shape = f"{{{len(view.box)}, {{{sizes}}}, {{{strides}}}, {{{', '.join(map(str, view.box[::-1]))}}}}}"
            start = c.bare(self.value(view.tensor.at(view.offset)))
            call = f"encode_map(&{name}, CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}, {start}, {shape})"
            lines += [f"CUtensorMap {name};", *self.checked(call)]
        arguments = ", ".join([words["arguments"], *map(self.name, step.maps)])
        return words | {"maps": "".join(f"{line}\n" for line in lines), "arguments": arguments}


def _unsigned(text: str) -> str:
    return text if text.isdigit() else f"cuuint64_t({text})"


class _AmperePrinter(_Printer):
    def compute(self, step: loop.Assign) -> str:
        if step.op in ("min", "max") and step.result.dtype is F32:
            return f"{step.op}_nan({', '.join(c.bare(self.value(arg)) for arg in step.args)})"
        return super().compute(step)


def _with_opt_in(body: Sequence[loop.Statement], gpu: Gpu) -> Iterator[loop.Statement]:
    """The limit is the same for every launch, so that host threads cannot undo each other's."""
    for step in body:
        if isinstance(step, loop.If):
            step = loop.If(step.condition, list(_with_opt_in(step.body, gpu)))
        elif isinstance(step, loop.Launch) and (step.local_bytes.const is None or step.local_bytes.const > _NO_OPT_IN):
            limit = "cudaFuncAttributeMaxDynamicSharedMemorySize"
            yield loop.Call("cudaFuncSetAttribute", (step.kernel, limit, str(gpu.machine.local_bytes)))
        yield step


def _needed(texts: dict[str, str], users: str) -> list[str]:
    kept, called = list[str](), set(_CALLED.findall(users))
    for name, text in reversed(texts.items()):
        if name in called:
            kept.append(text)
            called.update(_CALLED.findall(text))
    return kept[::-1]


def _code(texts: Iterable[str]) -> str:
    return "\n".join(line for text in texts for line in text.split("\n") if not line.lstrip().startswith("//"))


def _with_helpers(kernels: Mapping[str, Function], gpu: Gpu) -> list[str]:
    """Returns the device functions that some kernels call, and then the kernels.

    A producer takes no part in operations, so its kernel calls forms of the functions in which only consumers meet.
    """
    in_roles = {text: function for text, function in kernels.items() if _has_roles(function)}
    posting = (own for text, own in kernels.items() if text not in in_roles and re.search(r"\b(team|scan)_\w+\(", text))
    threads = max((own.threads for own in posting), default=1)
    texts = _device_functions(gpu.arch, threads)
    if not in_roles:
        return [*_needed(texts, _code(kernels)), *kernels]
    forms = for_consumers(library(gpu.arch, max(function.threads - 1 for function in in_roles.values()) // 128 * 128))
    own, others = _needed(forms, _code(in_roles)), [text for text in kernels if text not in in_roles]
    marked = {text: re.sub(rf"\b({'|'.join(forms)})(?=[<(])", r"consumers::\1", text) for text in in_roles}
    plain = {name: text for name, text in texts.items() if name not in forms}
    needed = {*_needed(texts, _code(others)), *_needed(plain, _code([*own, *in_roles]))}
    return [*(text for text in texts.values() if text in needed), *own, *(marked.get(text, text) for text in kernels)]


def _has_roles(kernel: Function) -> bool:
    return any(isinstance(parameter, TensorMap) for parameter in kernel.parameters)


def _qualifiers(kernel: Function) -> str:
    """With no least number of blocks, ptxas would spill registers to fit more of them."""
    cluster = f" __cluster_dims__({kernel.cluster}, 1, 1)" * (kernel.cluster > 1)
    return f'extern "C" __global__ void __launch_bounds__({kernel.threads}, {kernel.resident}){cluster}'


def print_source(name: str, functions: Sequence[Function], gpu: Gpu) -> str:
    """The last function may be the launcher."""
    unit = c.Unit(_DIALECT, functions, _AmperePrinter if gpu.arch >= 80 else _Printer)
    given: c.Given = {BLOCK_ID: "blockIdx.x", THREAD_ID: "threadIdx.x", SHARED: "shared"}
    on_device = [function for function in functions if function.kind != "host"]
    kernels = [unit.kernel(function, _qualifiers(function), given) for function in on_device]
    device_helpers = dict(unit.helpers)
    hosts = [function for function in functions if function.kind == "host"]
    persists = any(WORKERS in loop.references(host.body) for host in hosts)
    setup = "  const int multiprocessors = count_multiprocessors();" * persists
    words = c.LaunchSyntax("cudaError_t", "cudaStream_t", setup, "multiprocessors", "cudaGetLastError()")
    launchers = [unit.launcher(replace(host, body=list(_with_opt_in(host.body, gpu))), words) for host in hosts]
    code = _code(kernels)

    head = c.comment(f"{name} for {gpu.machine.name}, generated by texpr.")
    head += c.comment(f"Build with: nvcc -c FILE.cu {architecture_flag(gpu.arch)} -O3 -std=c++17 --fmad=false")
    head += c.comment("Multiplies and adds are fused only where it is written. Every buffer starts on 16 bytes.")
    types = {part.dtype for function in functions for part in function.parameters if isinstance(part, Buffer)}
    headers = ((F16, "half", "cuda_fp16.h"), (BF16, "bfloat16", "cuda_bf16.h"))
    head += _HEAD + [f"#include <{file}>" for dtype, word, file in headers if dtype in types or word in code]
    head += [TENSOR_MAP] * ("CUtensorMap" in code)
    parts = ["\n".join(head), "\n".join(device_helpers[key] for key in sorted(device_helpers))]
    if any(SHARED in loop.references(function.body) for function in functions):
        parts.append("extern __shared__ __align__(1024) uint8_t shared[];")
    parts += _with_helpers(dict(zip(kernels, on_device)), gpu)
    if launchers:
        host_helpers = [unit.helpers[key] for key in sorted(unit.helpers) if key not in device_helpers]
        host_helpers += _needed(HOST_FUNCTIONS | DEPENDENT_HOST_FUNCTIONS, "".join(launchers))
        parts.append(
            "\n".join(["#ifndef __CUDACC_RTC__", *unit.library_headers(), *host_helpers, *launchers, "#endif"])
        )
    return "\n\n".join(part for part in parts if part) + "\n"
