/*
 * anyccl's windows from inside a kernel. Valid as CUDA C, HIP, OpenCL C 2.0, and C99 or C++11 for
 * the host with GCC or Clang. It needs no library.
 *
 * Pass the kernel what anycclWindowDescriptor gives. Each function acts for the calling thread alone:
 * synchronise the block before one of its threads signals, and after one has waited. On AMD's GPUs a
 * thread that waits holds up its whole wave, so it must not wait for a signal from that wave.
 *
 * Kernels and the host's calls share a window's slots and barriers. A peer that is not a rank, or a
 * slot that is not below ANYCCL_WINDOW_SLOTS, gives 0 and touches nothing.
 */

#ifndef ANYCCL_DEVICE_H
#define ANYCCL_DEVICE_H

#define ANYCCL_WINDOW_SLOTS 16

#if defined(__CUDACC__)

typedef unsigned long long anycclWord;
#define ANYCCL_GLOBAL
#define ANYCCL_DEVICE_FN static __device__ __forceinline__
#define ANYCCL_LOAD_(word) (*(volatile anycclWord *)(word))
#define ANYCCL_STORE_(word, value) (*(volatile anycclWord *)(word) = (value))
#define ANYCCL_INCREMENT_(word) atomicAdd((word), 1ULL)
#define ANYCCL_FENCE_() __threadfence_system()
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
#define ANYCCL_PAUSE_() __nanosleep(64)
#else
#define ANYCCL_PAUSE_()
#endif

#elif defined(__HIP__)

typedef unsigned long long anycclWord;
#define ANYCCL_GLOBAL
#define ANYCCL_DEVICE_FN static __attribute__((device, always_inline)) inline
#define ANYCCL_LOAD_(word) __hip_atomic_load((word), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM)
#define ANYCCL_STORE_(word, value) \
  __hip_atomic_store((word), (value), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM)
#define ANYCCL_INCREMENT_(word) \
  __hip_atomic_fetch_add((word), 1ULL, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
/* Some releases of LLVM do not wait for the fence's write-back of the cache. */
#if defined(__GFX9__)
#define ANYCCL_AWAIT_ "s_waitcnt vmcnt(0)"
#elif defined(__GFX12__)
#define ANYCCL_AWAIT_ "s_wait_storecnt 0"
#else
#define ANYCCL_AWAIT_ ""
#endif
#define ANYCCL_FENCE_()                               \
  do {                                                \
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");     \
    __asm__ __volatile__(ANYCCL_AWAIT_ ::: "memory"); \
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");     \
  } while (0)
#define ANYCCL_PAUSE_() __builtin_amdgcn_s_sleep(2)

#elif defined(__OPENCL_C_VERSION__)

#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
typedef ulong anycclWord;
#define ANYCCL_GLOBAL __global
#define ANYCCL_DEVICE_FN static inline __attribute__((always_inline))
/* Not atomic loads and stores, which a card may lack for the host's memory. */
#define ANYCCL_LOAD_(word) (*(volatile __global anycclWord *)(word))
#define ANYCCL_STORE_(word, value) (*(volatile __global anycclWord *)(word) = (value))
#define ANYCCL_INCREMENT_(word) atom_inc(word)
#define ANYCCL_FENCE_() \
  atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_seq_cst, memory_scope_all_svm_devices)
/* A load may otherwise be served from the cache for good. */
#define ANYCCL_PAUSE_() ANYCCL_FENCE_()

#else

#include <sched.h>
typedef unsigned long long anycclWord;
#define ANYCCL_GLOBAL
#define ANYCCL_DEVICE_FN static inline
#define ANYCCL_LOAD_(word) __atomic_load_n((word), __ATOMIC_RELAXED)
#define ANYCCL_STORE_(word, value) __atomic_store_n((word), (value), __ATOMIC_RELAXED)
#define ANYCCL_INCREMENT_(word) __atomic_fetch_add((word), 1, __ATOMIC_RELAXED)
#define ANYCCL_FENCE_() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define ANYCCL_PAUSE_() sched_yield()

#endif

/** Only the functions below read it. Later releases add fields only past `structBytes`. */
typedef struct anycclDeviceWindow {
  anycclWord structBytes, rank, size, bytes;
  /* Arrays by peer: its memory, this rank's row of its counters, and that row's copy here. */
  anycclWord windows, outboxes, issued;
  /* Words in the host's memory. A counter's value is its sum over the rows. */
  anycclWord state, barriers, awaited, rows, rowCount;
} anycclDeviceWindow;

typedef ANYCCL_GLOBAL const anycclDeviceWindow *anycclDeviceWindow_t;

#define ANYCCL_ROW_ 32
#define ANYCCL_WORDS_(address) ((ANYCCL_GLOBAL anycclWord *)(address))

ANYCCL_DEVICE_FN void anycclDeviceAdd_(anycclDeviceWindow_t window, anycclWord peer, int counter) {
  ANYCCL_GLOBAL anycclWord *issued = ANYCCL_WORDS_(window->issued) + peer * ANYCCL_ROW_ + counter;
  ANYCCL_GLOBAL anycclWord *outbox = ANYCCL_WORDS_(ANYCCL_WORDS_(window->outboxes)[peer]) + counter;
  anycclWord stored, count;
  /* Atomics work only in this device's memory, so the count is made there and then copied. Copies by
   * two threads may cross, and so each goes on until what it stored is the latest. */
  ANYCCL_FENCE_();
  count = ANYCCL_INCREMENT_(issued) + 1;
  do {
    stored = count;
    ANYCCL_FENCE_();
    ANYCCL_STORE_(outbox, stored);
    ANYCCL_FENCE_();
    count = ANYCCL_LOAD_(issued);
  } while (count != stored);
}

ANYCCL_DEVICE_FN anycclWord anycclDeviceSum_(anycclDeviceWindow_t window, int counter) {
  anycclWord sum = 0, row;
  for (row = 0; row < window->rowCount; row++) {
    sum += ANYCCL_LOAD_(ANYCCL_WORDS_(window->rows) + row * ANYCCL_ROW_ + counter);
  }
  return sum;
}

ANYCCL_DEVICE_FN int anycclDeviceAwait_(anycclDeviceWindow_t window, int counter, anycclWord atLeast) {
  unsigned polls = 0;
  while (anycclDeviceSum_(window, counter) < atLeast) {
    if (ANYCCL_LOAD_(ANYCCL_WORDS_(window->state)) != 0) return 0;
    /* The host keeps the deadline, and watches the peers. */
    if (++polls % 256 == 0) ANYCCL_STORE_(ANYCCL_WORDS_(window->awaited) + counter, atLeast);
    ANYCCL_PAUSE_();
  }
  ANYCCL_FENCE_();
  return 1;
}

ANYCCL_DEVICE_FN int anycclDeviceRank(anycclDeviceWindow_t window) { return (int)window->rank; }

ANYCCL_DEVICE_FN int anycclDeviceSize(anycclDeviceWindow_t window) { return (int)window->size; }

ANYCCL_DEVICE_FN anycclWord anycclDeviceBytes(anycclDeviceWindow_t window) { return window->bytes; }

/** A peer's memory, or 0 if this device cannot reach it. */
ANYCCL_DEVICE_FN ANYCCL_GLOBAL void *anycclDevicePeerPointer(anycclDeviceWindow_t window, int peer) {
  anycclWord address = (anycclWord)peer < window->size ? ANYCCL_WORDS_(window->windows)[peer] : 0;
  return (ANYCCL_GLOBAL void *)address;
}

/**
 * Adds 1 to a slot of any rank's, and gives 1. Whoever sees that also sees this thread's earlier
 * stores. Any number of threads may signal at once.
 */
ANYCCL_DEVICE_FN int anycclDeviceSignal(anycclDeviceWindow_t window, int peer, int slot) {
  if ((anycclWord)peer >= window->size || (unsigned)slot >= ANYCCL_WINDOW_SLOTS) return 0;
  anycclDeviceAdd_(window, (anycclWord)peer, slot);
  return 1;
}

/**
 * Gives 1 once this rank's slot has had `atLeast` signals. It gives 0 if the communicator fails or is
 * aborted first, and anycclCommGetAsyncError then says why.
 */
ANYCCL_DEVICE_FN int anycclDeviceWaitSignal(anycclDeviceWindow_t window, int slot, anycclWord atLeast) {
  return (unsigned)slot < ANYCCL_WINDOW_SLOTS && anycclDeviceAwait_(window, slot, atLeast);
}

/** Waits for every rank, and gives what a wait does. One thread of a rank calls it at a time. */
ANYCCL_DEVICE_FN int anycclDeviceBarrier(anycclDeviceWindow_t window) {
  anycclWord number = ANYCCL_LOAD_(ANYCCL_WORDS_(window->barriers)) + 1, distance;
  int counter = ANYCCL_WINDOW_SLOTS;
  ANYCCL_STORE_(ANYCCL_WORDS_(window->barriers), number);
  for (distance = 1; distance < window->size; distance *= 2, counter++) {
    anycclWord ahead = window->rank + distance;
    anycclDeviceAdd_(window, ahead < window->size ? ahead : ahead - window->size, counter);
    if (!anycclDeviceAwait_(window, counter, number)) return 0;
  }
  return 1;
}

#endif /* ANYCCL_DEVICE_H */
