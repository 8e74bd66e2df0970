// What `ordering.h` declares, in the terms of PTX's memory model.

// Relaxed accesses keep their order with each other and with fences, but plain ones may pass them.
#define ACCESSORS(suffix, scope, Word, constraint)                                              \
    INLINE Word load_##suffix(const Word *word) {                                               \
        Word value;                                                                             \
        asm volatile("ld.relaxed." scope "." #Word " %0, [%1];"                                 \
                     : "=" constraint(value) : "l"(word));                                      \
        return value;                                                                           \
    }                                                                                           \
    INLINE void store_##suffix(Word *word, Word value) {                                        \
        asm volatile("st.relaxed." scope "." #Word " [%0], %1;"                                 \
                     : : "l"(word), constraint(value));                                         \
    }

ACCESSORS(system, "sys", u32, "r")
ACCESSORS(system, "sys", u64, "l")
ACCESSORS(device, "gpu", u64, "l")

INLINE void load_system_neighbours(const u64 *words, u64 &first, u64 &second) {
    asm volatile("ld.relaxed.sys.v2.u64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(words));
}

#define PAIR_GAP 1

INLINE void load_system_pair(const u64 *words, u64 &first, u64 &second) {
    load_system_neighbours(words, first, second);
}

INLINE void store_system_pair(u64 *words, u64 first, u64 second) {
    asm volatile("st.relaxed.sys.v2.u64 [%0], {%1, %2};" : : "l"(words), "l"(first), "l"(second));
}

INLINE void fence_for_cpu() { asm volatile("membar.sys;" : : : "memory"); }

INLINE void release_to_cpu(u64 *word, u64 value) {
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

INLINE void fence_system() { asm volatile("fence.acq_rel.sys;" : : : "memory"); }
INLINE void fence_device() { asm volatile("fence.acq_rel.gpu;" : : : "memory"); }

INLINE bool all_agree(bool vote) { return __syncthreads_and(vote); }

INLINE void sleep_briefly() { __nanosleep(20); }

// NVRTC 12.0 otherwise takes any pointer that may be a parameter's for one that is.
INLINE const u64 *as_generic(const u64 *parameter) {
    asm("" : "+l"(parameter));
    return parameter;
}

#define AS_FLAT(pointer) (pointer)
#define ADDRESS_IN_PARAMETER(parameter, field) as_generic(parameter.field)

#define CLOCK_MASK (~0u)

INLINE u32 read_clock() {
    u32 cycles;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(cycles));
    return cycles;
}
