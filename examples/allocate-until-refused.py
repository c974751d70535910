"""Allocates GPU memory by each of CUDA's routes until it is refused, and prints how much each route got.

Run it in a pod that has a share of an NVIDIA GPU. It needs only Python and the driver:

    kubectl exec -i POD -- python3 - < allocate-until-refused.py

It stops 1 GiB above the share, so the GPU must have that much free. It exits 1 if a route got that far.
Managed memory does not count for that, since no limit covers it.
"""

import ctypes
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache
from multiprocessing.synchronize import Barrier

MIB = 2**20
STEP = 64 * MIB
OUT_OF_MEMORY = 2
PINNED_ON_DEVICE_0 = (1, 0, 1, 0)  # how CUmemPoolProps and CUmemAllocationProp both begin
FLOAT = 0x20
ATTACH_GLOBAL = 1


class CudaError(Exception):
    pass


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    result = getattr(library(), name)(*arguments)
    if result == OUT_OF_MEMORY:
        raise MemoryError
    if result:
        raise CudaError(f"{name} gave CUDA error {result}")


def create(name: str, *arguments: object) -> c_void_p:
    """Calls a function whose first argument receives a handle or an address."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def properties() -> ctypes.Array[ctypes.c_int]:
    return (ctypes.c_int * 22)(*PINNED_ON_DEVICE_0)


def plain() -> None:
    create("cuMemAlloc_v2", c_size_t(STEP))


def pitched() -> None:
    create("cuMemAllocPitch_v2", byref(c_size_t()), c_size_t(8192), c_size_t(STEP // 8192), 4)


def array() -> None:
    create("cuArrayCreate_v2", (c_uint64 * 3)(4096, STEP // 4 // 4096, 1 << 32 | FLOAT))  # one channel


def stream_ordered() -> None:
    create("cuMemAllocAsync", c_size_t(STEP), None)


@cache
def own_pool() -> c_void_p:
    return create("cuMemPoolCreate", properties())


def from_pool() -> None:
    create("cuMemAllocFromPoolAsync", c_size_t(STEP), own_pool(), None)


def virtual_memory() -> None:
    create("cuMemCreate", c_size_t(STEP), properties(), c_uint64(0))


class AllocationNode(ctypes.Structure):
    _fields_ = (
        ("pool", ctypes.c_int * 22),
        ("access", c_void_p),
        ("access_count", c_size_t),
        ("size", c_size_t),
        ("address", c_void_p),
    )


def in_a_graph() -> None:
    graph = create("cuGraphCreate", 0)
    node = AllocationNode(pool=properties(), size=STEP)
    create("cuGraphAddMemAllocNode", graph, None, c_size_t(0), byref(node))
    call("cuGraphLaunch", create("cuGraphInstantiateWithFlags", graph, c_uint64(0)), None)


def managed() -> None:
    address = create("cuMemAllocManaged", c_size_t(STEP), ATTACH_GLOBAL)
    call("cuMemsetD8_v2", address, 1, c_size_t(STEP))  # it reaches the GPU only when it is used


def allocate(route: Callable[[], None], most: int) -> int:
    """Returns the bytes that this process got by one route."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", 0))
    for total in range(0, most, STEP):
        try:
            route()
            call("cuCtxSynchronize")
        except MemoryError:
            return total
    return most


def allocate_and_hold(most: int, barrier: Barrier) -> int:
    try:
        return allocate(plain, most)
    except MemoryError:  # the other process has left no room even for a context
        return 0
    finally:
        barrier.wait()


def measure(route: Callable[[], None], most: int) -> int:
    """Runs a route in a process of its own, whose end frees the memory."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(allocate, route, most).result()


def measure_two_processes(most: int) -> int:
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(2) as pool:
        return sum(pool.map(allocate_and_hold, [most // 2] * 2, [manager.Barrier(2)] * 2))


def main() -> None:
    if "GPUHERD_MEMORY_BYTES" not in os.environ:
        sys.exit("GPUHERD_MEMORY_BYTES is not set; run this in a container that has a share of a GPU")
    multiprocessing.set_start_method("fork")  # a script from standard input cannot be imported again
    share = int(os.environ["GPUHERD_MEMORY_BYTES"])
    most = share + 1024 * MIB
    print(f"The share is {share // MIB} MiB, and its limit is {os.environ.get('GPUHERD_MEMORY_LIMIT')}.")
    escaped = False
    for route in (
        plain,
        pitched,
        array,
        stream_ordered,
        from_pool,
        virtual_memory,
        in_a_graph,
        managed,
        None,
    ):
        name = route.__name__.replace("_", " ") if route else "two processes"
        try:
            total = measure(route, most) if route else measure_two_processes(most)
        except (CudaError, MemoryError) as error:
            print(f"{name:16} could not be tried: {error!r}", flush=True)
            escaped = True
            continue
        print(
            f"{name:16} {total // MIB:6} MiB  {'held' if total <= share else 'ABOVE THE SHARE'}", flush=True
        )
        escaped |= total > share and route is not managed
    sys.exit(escaped)


if __name__ == "__main__":
    main()
