"""How fast one card of each GPU architecture is.

Bandwidths, clocks and the widths of units are the vendor's nominal figures. The other rates are assumed, apart from
those that were measured on an H100.
"""

from dataclasses import replace

from texpr.ir.dtypes import BF16, F16, I8, TF32
from texpr.schedule.rates import Basis, Link, Occupancy, Rates, Unit
from texpr.targets.cuda.costs import DOUBLE, ISSUE, SHARED, SPECIAL

SECTOR_BYTES = 32
STREAMING, ISSUING = 0.86, 0.79  # the shares of the bandwidth and of the issue slots that kernels can fill


def _card(
    name: str,
    basis: Basis,
    *,
    multiprocessors: int,
    clock: float,
    bandwidth: float,
    issue: float,
    doubles: int,
    tensor: int,
    threads: int,
    shared_kib: int,
) -> Rates:
    """`issue`, `doubles` and `tensor` are a multiprocessor's lanes, f64 lanes and 16-bit multiply-adds in a cycle."""
    return Rates(
        name,
        basis,
        launch_seconds=3e-6,
        memory=Link(bandwidth, 64 * clock, 600e-9, sector_bytes=SECTOR_BYTES, efficiency=STREAMING),
        cache=Link(32 * clock * multiprocessors, 64 * clock, 260 / clock, sector_bytes=SECTOR_BYTES),
        units={
            ISSUE: Unit(issue * clock, efficiency=ISSUING),
            SPECIAL: Unit(16 * clock, concurrent=True),
            DOUBLE: Unit(doubles * clock, concurrent=True),
            SHARED: Unit(32 * clock, start_seconds=30 / clock, concurrent=True),
        },
        multiply_adds={F16: tensor * clock, BF16: tensor * clock, I8: 2 * tensor * clock, TF32: tensor * clock / 2},
        occupancy=Occupancy(threads, shared_kib << 10, 256 << 10, 3 << 10, 4 * 32, 4 * 255),
        warp_share=1 / 8,  # a warp has one of four schedulers, and issues in every second cycle at best
        matrix_share=1 / 4,  # and one of four tensor cores
    )


T4 = _card(
    "the T4",
    Basis.ROOFLINE,
    multiprocessors=40,
    clock=1.59e9,
    bandwidth=320e9,
    issue=64,
    doubles=2,
    tensor=512,
    threads=1024,
    shared_kib=64,
)
A100 = _card(
    "the A100 of 40 GB",
    Basis.ROOFLINE,
    multiprocessors=108,
    clock=1.41e9,
    bandwidth=1555e9,
    issue=64,
    doubles=32,
    tensor=1024,
    threads=2048,
    shared_kib=164,
)
_NOMINAL_H100 = _card(
    "the H100 SXM",
    Basis.MEASURED,
    multiprocessors=132,
    clock=1.755e9,
    bandwidth=3352e9,
    issue=128,
    doubles=64,
    tensor=2048,
    threads=2048,
    shared_kib=228,
)
assert _NOMINAL_H100.cache is not None
H100 = replace(
    _NOMINAL_H100,
    launch_seconds=1e-6,  # a kernel that adds one row takes 0.8 to 1.1 µs in a graph
    memory=replace(
        _NOMINAL_H100.memory,
        efficiency=0.9,  # a copy moves 3,003 GB/s
        latency=400e-9,  # fitted to products with one row that keep too few bytes in flight
    ),
    cache=replace(
        _NOMINAL_H100.cache,
        bandwidth=10e12,  # products in tiles too small for the tensor cores load 8 to 14 TB/s
        core_bandwidth=155e9,  # what a producer loads while most multiprocessors are idle
        run_seconds=0.6e-9,  # a bulk copy takes 2.7 ns for a line that it asks for in 4.5 sectors
    ),
    # The best kernel of pranjalssh/fast.cu keeps up 808 TFLOP/s in bf16 at 8192 cubed, and cuBLAS is within 2% of that.
    sustained_share=808e12 / (2 * 132 * _NOMINAL_H100.multiply_adds[BF16]),
)
RATES = {75: T4, 80: A100, 90: H100}  # by architecture
