// The kernels that do one round of a call, as OpenCL C. They never wait: their stream does that.
//
// Each row of the grid does one row of a table. `src/round.rs` is the other side, and says what the
// table holds.

#include "shim.h"

#include "chunk.h"

#define ROW_WORDS 16
#define COPY (XOR + 1)
// The state counts finished work items below this bit, and failed checks from it on.
#define FAILED_SHIFT 20
#define FLAGS_AT_ONCE 8

typedef GLOBAL const u64 *Words;

// OpenCL C 1.2's own atomics would get the scope of a work group.
__attribute__((overloadable)) u32 __spirv_AtomicIAdd(GLOBAL u32 *word, int scope, int order, u32 addend);
#define DEVICE_SCOPE 1
#define ACQUIRE_RELEASE_GLOBAL 0x208

typedef struct {
    Buffer sources[2];
    Buffer destinations[1];
    Words later_sources, later_destinations;
    u32 source_count, destination_count, op, finish;
    u64 operand;
} FoldArgs;

INLINE Buffer later_source(const FoldArgs *args, u32 index) {
    return (Buffer)args->later_sources[index];
}

INLINE Buffer later_destination(const FoldArgs *args, u32 index) {
    return (Buffer)args->later_destinations[index];
}

// A fold of one float would change a NaN's bits.
INLINE void copy_chunk(const FoldArgs *args, u64 offset, u32 bytes) {
    Chunk chunk;
    load_chunk(&chunk, args->sources[0] + offset, bytes);
    store_chunk(&chunk, args->destinations[0] + offset, bytes);
    KEEP_ROLLED for (u32 index = 1; index < args->destination_count; index++) {
        store_chunk(&chunk, later_destination(args, index) + offset, bytes);
    }
}

// As `fold_all_`, for elements whose size is the operand.
static void copy_all(const FoldArgs *args, u64 count, u64 head, u64 vectors) {
    u32 bytes = (u32)args->operand;
    u64 in_vectors = vectors * (VECTOR_BYTES / bytes);
    KEEP_ROLLED for (u64 vector = THREAD_INDEX; vector < vectors; vector += THREAD_COUNT) {
        copy_chunk(args, head * bytes + vector * VECTOR_BYTES, VECTOR_BYTES);
    }
    KEEP_ROLLED for (u64 single = THREAD_INDEX; single < count - in_vectors; single += THREAD_COUNT) {
        copy_chunk(args, (single < head ? single : single + in_vectors) * bytes, bytes);
    }
}

// The last row has where each of these lists starts, and where the last one ends.
enum { STORES, CHECKS, FLAGS, ON_SUCCESS, ON_FAILURE, LISTS_END, STATE };

// Says whether a check has failed.
static u32 store_and_check(Words table, Words row) {
    u32 has_failed = 0;
    KEEP_ROLLED for (u64 at = row[STORES] + 2 * THREAD_INDEX; at < row[CHECKS]; at += 2 * THREAD_COUNT) {
        *(GLOBAL u64 *)table[at] = table[at + 1];
    }
    KEEP_ROLLED for (u64 at = row[CHECKS] + 2 * THREAD_INDEX; at < row[FLAGS]; at += 2 * THREAD_COUNT) {
        has_failed |= *(Words)table[at] != table[at + 1];
    }
    return has_failed;
}

// The work item that finishes last reads the flags, which must come after every load of a payload.
static void conclude(Words table, Words row, u32 has_failed) {
    GLOBAL u32 *state = (GLOBAL u32 *)row[STATE];
    if (!state) return;
    u32 share = 1 + (has_failed << FAILED_SHIFT);
    u32 total = __spirv_AtomicIAdd(state, DEVICE_SCOPE, ACQUIRE_RELEASE_GLOBAL, share) + share;
    if (total % (1 << FAILED_SHIFT) != THREAD_COUNT * get_global_size(1)) return;

    u32 failures = total >> FAILED_SHIFT;
    KEEP_ROLLED for (u64 at = row[FLAGS]; at < row[ON_SUCCESS]; at += FLAGS_AT_ONCE) {
        UNROLL for (u32 nth = 0; nth < FLAGS_AT_ONCE; nth++) failures |= *(GLOBAL u32 *)table[at + nth];
    }
    // A failure stays, for the later rounds.
    *state = failures ? 1 << FAILED_SHIFT : 0;
    u32 list = failures ? ON_FAILURE : ON_SUCCESS;
    KEEP_ROLLED for (u64 at = row[list]; at < row[list + 1]; at += 2) {
        *(GLOBAL u32 *)table[at] = (u32)table[at + 1];
    }
}

#define AFTER_EACH_FOLD                                                                           \
    KERNEL void TYPED(round_)(Words table) {                                                      \
        Words row = table + ROW_WORDS * get_global_id(1);                                         \
        Words last_row = table + ROW_WORDS * (get_global_size(1) - 1);                            \
        u32 has_failed = 0;                                                                       \
        if (row == last_row) {                                                                    \
            has_failed = store_and_check(table, row);                                             \
        } else {                                                                                  \
            FoldArgs args = {{(Buffer)row[0], (Buffer)row[1]}, {(Buffer)row[2]}, table + row[3],  \
                             table + row[4], (u32)row[5], (u32)row[6], (u32)row[7], (u32)row[8],  \
                             row[9]};                                                             \
            if (args.op == COPY) {                                                                \
                copy_all(&args, row[10], row[11], row[12]);                                       \
            } else {                                                                              \
                TYPED(fold_all_)(&args, row[10], row[11], row[12], THREAD_INDEX, THREAD_COUNT);   \
            }                                                                                     \
        }                                                                                         \
        conclude(table, last_row, has_failed);                                                    \
    }

#include "types.h"
