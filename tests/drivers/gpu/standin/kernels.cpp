// The driver's own kernel source, compiled for the CPU. One thread of the grid runs after another.
#define __device__
#define __global__
static thread_local struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;

#include "kernels.h"
#include "kernels.cu"

extern "C" void run_grid(bool is_copy, const void *arguments, unsigned grid, unsigned block) {
    // Fewer threads than were asked for, since a wide stride through memory is slow on a CPU.
    gridDim.x = grid < 2 ? grid : 2, blockDim.x = block < 2 ? block : 2;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
            is_copy ? npurt_copy(*(const CopyArguments *)arguments) : npurt_elementwise(*(const ElementwiseArguments *)arguments);
}
