// What CUDA C, HIP and OpenCL C spell differently.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef int i32;

#define UNROLL _Pragma("unroll")
#define KEEP_ROLLED _Pragma("unroll 1")

#ifdef __CUDACC__

typedef unsigned long long u64;
typedef long long i64;

#define KERNEL extern "C" __global__
#define INLINE static __device__ __forceinline__
#define GLOBAL
// A parameter that is read where it lies, and not copied.
#define IN_PLACE const __grid_constant__
// A value that is the same in all threads.
#define UNIFORM(value) value
#ifdef FOLDS_SHARED_MEMORY
#define ASSUME_GLOBAL(pointer)
#else
// Spares the generic loads and stores that a pointer from the table would get.
#define ASSUME_GLOBAL(pointer) __builtin_assume(__isGlobal(pointer))
#endif
#define THREAD_INDEX ((u64)blockIdx.x * blockDim.x + threadIdx.x)
#define THREAD_COUNT ((u64)gridDim.x * blockDim.x)
#define clz(value) ((u32)__clz((i32)(value)))
#define f32_to_bits __float_as_uint
#define f32_from_bits __uint_as_float
#define f64_to_bits(value) ((u64)__double_as_longlong(value))
#define f64_from_bits(bits) __longlong_as_double((i64)(bits))

#elif defined(__HIP__)

#include "shim_hip.h"

#else

#pragma OPENCL FP_CONTRACT OFF

typedef ulong u64;
typedef long i64;

#define KERNEL __kernel
#define INLINE static inline __attribute__((always_inline))
#define GLOBAL __global
#define ASSUME_GLOBAL(pointer)
#define THREAD_INDEX ((u64)get_global_id(0))
#define THREAD_COUNT ((u64)get_global_size(0))
#define f32_to_bits as_uint
#define f32_from_bits as_float
#define f64_to_bits as_ulong
#define f64_from_bits as_double

#endif
