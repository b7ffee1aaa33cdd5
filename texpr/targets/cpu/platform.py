"""The host itself as a platform to export for: its memory is the C library's, and it has no queues."""

from texpr.targets.cpu import jit
from texpr.targets.cpu.machine import Processor, host_architecture, missing
from texpr.targets.platform import Build, Collectives, Group, Native, Platform, Runtime

_RUNTIME = Runtime(
    header="stdlib.h",
    queue="void*",
    status="int",
    create_queue="*queue = nullptr, 0",
    destroy_queue="(void)queue, 0",
    wait="(void)queue, 0",
    allocate="posix_memalign(pointer, 128, bytes)",
    release="free(pointer), 0",
    upload="!__builtin_memcpy(to, from, bytes)",
    download="!__builtin_memcpy(to, from, bytes)",
    clear="(void)queue, __builtin_memset(to, 0, bytes), 0",
)

_MPI = Group(
    header="mpi.h",
    communicator="MPI_Comm*",
    id="MPI_Comm",
    count_devices="*count = 1, 0",
    use_device="device",
    new_id="*id = MPI_COMM_WORLD, MPI_Init(nullptr, nullptr)",
    join="(void)rank, (void)ranks, *communicator = id, 0",
    leave="(void)communicator, MPI_Finalize()",
    rank="MPI_Comm_rank(*communicator, rank)",
    ranks="MPI_Comm_size(*communicator, ranks)",
)

_UNNAMED = ("f16c", "lzcnt", "movbe")  # older compilers cannot ask for these, which every processor with AVX2 has


def platform(processor: Processor, source: str, threads: int | None) -> Platform:
    architecture = processor.architecture or host_architecture()
    return Platform(
        card=f"an {architecture} processor",
        suffix=".ll",
        largest_buffer=(1 << 47) - 1,
        alignment=1,
        runtime=_RUNTIME,
        parts=(),
        build=Build("", "$(CXX) -std=c++17 -O2 -fPIC -c $< -o $@", "$(CXX)", "-pthread -lm"),
        collectives=Collectives(_MPI, (), "", ""),
        missing_card=lambda folders: missing(processor),
        standalone=None,
        native=Native(
            architecture,
            features=tuple(name for name in (*processor.needs, *processor.extras) if name not in _UNNAMED),
            objects={"kernels.o": jit.object_code(source, processor), "pool.o": jit.file_code("pool.ll", architecture)},
            threads=threads,
            most_threads=jit.MOST_WORKERS,
        ),
    )
