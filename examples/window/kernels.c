/*
 * Both collectives as kernels of one block, in CUDA C, HIP, OpenCL C or the host's C. They need a
 * pointer to every peer's window. launch.c runs them.
 */

#include <anyccl_device.h>
#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define KERNEL extern "C" __global__
#define THREAD ((int)threadIdx.x)
#define THREADS ((int)blockDim.x)
#define SYNCHRONISE_BLOCK() __syncthreads()
#elif defined(__OPENCL_C_VERSION__)
#define KERNEL __kernel
#define THREAD ((int)get_local_id(0))
#define THREADS ((int)get_local_size(0))
#define SYNCHRONISE_BLOCK() work_group_barrier(CLK_GLOBAL_MEM_FENCE, memory_scope_all_svm_devices)
#else
#define KERNEL static
#define THREAD 0
#define THREADS 1
#define SYNCHRONISE_BLOCK()
#endif

typedef ANYCCL_GLOBAL float *Floats;

ANYCCL_DEVICE_FN void copy(Floats to, Floats from, int count) {
  for (int i = THREAD; i < count; i += THREADS) to[i] = from[i];
}

/* A failed wait leaves wrong results, and the host then finds the communicator failed. */
ANYCCL_DEVICE_FN void block_barrier(anycclDeviceWindow_t window) {
  SYNCHRONISE_BLOCK();
  if (THREAD == 0) anycclDeviceBarrier(window);
  SYNCHRONISE_BLOCK();
}

/* As in all_gather.c, even and odd rounds have their own half of the window and their own slot. */
KERNEL void all_gather(anycclDeviceWindow_t window, Floats input, Floats output, int count,
                       unsigned round) {
  int rank = anycclDeviceRank(window), size = anycclDeviceSize(window), slot = (int)(round % 2);
  int start = slot * size * count;
  for (int peer = 0; peer < size; peer++) {
    copy((Floats)anycclDevicePeerPointer(window, peer) + start + rank * count, input, count);
  }
  SYNCHRONISE_BLOCK();
  for (int peer = THREAD; peer < size; peer += THREADS) anycclDeviceSignal(window, peer, slot);
  SYNCHRONISE_BLOCK();
  if (THREAD == 0) anycclDeviceWaitSignal(window, slot, (round / 2 + 1) * (anycclWord)size);
  SYNCHRONISE_BLOCK();
  copy(output, (Floats)anycclDevicePeerPointer(window, rank) + start, size * count);
}

KERNEL void reduce_scatter(anycclDeviceWindow_t window, Floats input, Floats output, int count) {
  int rank = anycclDeviceRank(window), size = anycclDeviceSize(window);
  Floats slots = (Floats)anycclDevicePeerPointer(window, rank);
  /* After this, no peer still reads last round's slots. */
  block_barrier(window);
  for (int peer = 0; peer < size; peer++) {
    copy((Floats)anycclDevicePeerPointer(window, peer) + rank * count, input + peer * count, count);
  }
  block_barrier(window);
  for (int i = THREAD; i < count; i += THREADS) {
    float sum = 0;
    for (int sender = 0; sender < size; sender++) sum += slots[sender * count + i];
    output[i] = sum;
  }
}
