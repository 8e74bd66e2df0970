// What the kernels need of HIP's headers, from clang's built-in functions. So no ROCm is needed to build them.

typedef unsigned long long u64;
typedef long long i64;
typedef u32 uint4 __attribute__((ext_vector_type(4)));

#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads, blocks) __attribute__((amdgpu_flat_work_group_size(threads, threads)))

#define KERNEL extern "C" __global__ __attribute__((amdgpu_flat_work_group_size(1, 256)))
#define INLINE static __device__ inline __attribute__((always_inline))
#define IN_PLACE const
#define IN_GLOBAL_MEMORY __attribute__((address_space(1)))
#ifdef FOLDS_SHARED_MEMORY
#define GLOBAL
#else
#define GLOBAL IN_GLOBAL_MEMORY
#endif
#define ASSUME_GLOBAL(pointer)

typedef struct {
    u32 x;
} Index;

// LLVM would otherwise work out all that follows from it ahead of the loops, and run out of registers.
INLINE Index thread_index() {
    u32 index = __builtin_amdgcn_workitem_id_x();
    asm volatile("" : "+v"(index));
    __builtin_assume(index < 256);
    return {index};
}

#define threadIdx thread_index()
#define blockIdx (Index{__builtin_amdgcn_workgroup_id_x()})
#define blockDim (Index{__builtin_amdgcn_workgroup_size_x()})
// The first hidden argument is the number of blocks.
#define BLOCK_COUNT (*(const __attribute__((address_space(4))) u32 *)__builtin_amdgcn_implicitarg_ptr())
#define THREAD_INDEX ((u64)blockIdx.x * blockDim.x + threadIdx.x)
#define THREAD_COUNT ((u64)BLOCK_COUNT * blockDim.x)

#define clz(value) ((u32)__builtin_clz(value))
#define fabs __builtin_elementwise_abs
#define f32_to_bits(value) __builtin_bit_cast(u32, value)
#define f32_from_bits(bits) __builtin_bit_cast(float, (u32)(bits))
#define f64_to_bits(value) __builtin_bit_cast(u64, value)
#define f64_from_bits(bits) __builtin_bit_cast(double, (u64)(bits))

template <class A, class B> INLINE auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> INLINE auto max(A a, B b) { return a > b ? a : b; }

// LLVM takes what is loaded through a generic pointer to differ among lanes, and would then keep every
// branch's values in registers at once.
template <class Value> INLINE Value uniform(Value value) {
    struct Words {
        u32 each[sizeof(Value) / 4];
    } words = __builtin_bit_cast(Words, value);
    UNROLL for (u32 &word : words.each) word = __builtin_amdgcn_readfirstlane(word);
    return __builtin_bit_cast(Value, words);
}

#define UNIFORM(value) uniform(value)

// Waits until the wave's accesses and cache operations are complete. LLVM cannot leave this out.
INLINE void await_memory() {
#if defined(__GFX9__)
    asm volatile("s_waitcnt vmcnt(0)" : : : "memory");
#elif defined(__GFX11__)
    asm volatile("s_waitcnt vmcnt(0)\n s_waitcnt_vscnt null, 0" : : : "memory");
#else
    asm volatile("s_wait_loadcnt 0\n s_wait_storecnt 0" : : : "memory");
#endif
}

// The instruction alone orders no memory. With the wait, one wave's fence cannot overtake another's stores.
INLINE void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    await_memory();
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
