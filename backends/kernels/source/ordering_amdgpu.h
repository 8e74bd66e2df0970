// What `ordering.h` declares, in the terms of LLVM's memory model. LLVM knows what each chip's caches need.

// Being volatile, relaxed accesses keep their order with each other, and none is left out.
#define WORD(Word, address) ((volatile IN_GLOBAL_MEMORY Word *)(address))
#define ACCESSORS(suffix, scope, Word)                                          \
    INLINE Word load_##suffix(const Word *word) {                               \
        return __hip_atomic_load(WORD(Word, word), __ATOMIC_RELAXED, scope);    \
    }                                                                           \
    INLINE void store_##suffix(Word *word, Word value) {                        \
        __hip_atomic_store(WORD(Word, word), value, __ATOMIC_RELAXED, scope);   \
    }

ACCESSORS(system, __HIP_MEMORY_SCOPE_SYSTEM, u32)
ACCESSORS(system, __HIP_MEMORY_SCOPE_SYSTEM, u64)
ACCESSORS(device, __HIP_MEMORY_SCOPE_AGENT, u64)

// The model has no atomic access of 16 bytes. This gap lets a wave's access fill whole lines anyway.
#define PAIR_GAP 64

INLINE void load_system_neighbours(const u64 *words, u64 &first, u64 &second) {
    first = load_system(words), second = load_system(words + 1);
}

INLINE void load_system_pair(const u64 *words, u64 &first, u64 &second) {
    first = load_system(words), second = load_system(words + PAIR_GAP);
}

INLINE void store_system_pair(u64 *words, u64 first, u64 second) {
    store_system(words, first), store_system(words + PAIR_GAP, second);
}

// A release must wait for its write-back of the cache. LLVM 22 drops that wait if the wave has no access
// of its own in flight, although other waves' stores are still in the cache.
#define FENCE(order, scope) (__builtin_amdgcn_fence(order, scope), await_memory())

// In two halves, by which the emulator tells it from the fences that order kernels.
INLINE void fence_for_cpu() {
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
    FENCE(__ATOMIC_RELEASE, "");
}

INLINE void release_to_cpu(u64 *word, u64 value) {
    FENCE(__ATOMIC_RELEASE, "");
    store_system(word, value);
}

// The model also puts that wait ahead of the invalidation.
INLINE void fence_system() { FENCE(__ATOMIC_RELEASE, ""), FENCE(__ATOMIC_ACQUIRE, ""); }
INLINE void fence_device() { FENCE(__ATOMIC_RELEASE, "agent"), FENCE(__ATOMIC_ACQUIRE, "agent"); }

// AMD's barrier takes no vote. So each wave leaves a byte here, for every 32 of its lanes.
__shared__ u64 dissent;

INLINE bool all_agree(bool vote) {
    bool dissents = __builtin_amdgcn_ballot_w64(!vote) != 0;
    if (threadIdx.x % 32 == 0) ((u8 *)&dissent)[threadIdx.x / 32] = dissents;
    __syncthreads();
    // This tells the compiler that all lanes have the same answer.
    bool are_agreed = __builtin_amdgcn_readfirstlane(dissent == 0);
    __syncthreads();
    return are_agreed;
}

INLINE void sleep_briefly() { __builtin_amdgcn_s_sleep(1); }

// For a pointer that will lie outside shared memory. LLVM would offset it in 32 bits, and lose the borrow.
INLINE u8 *AS_FLAT(u8 *pointer) {
    asm("" : "+v"(pointer));
    return pointer;
}

// Clang would copy a parameter whose address is taken to each thread's scratch memory.
#define ADDRESS_IN_PARAMETER(parameter, field) \
    ((const decltype(parameter) *)__builtin_amdgcn_kernarg_segment_ptr())->field

// RDNA 3 counts in 20 bits.
#ifdef __GFX11__
#define CLOCK_MASK 0xfffffu
#else
#define CLOCK_MASK (~0u)
#endif

INLINE u32 read_clock() { return (u32)__builtin_readcyclecounter(); }
