// The fold of one type. OpenCL C has no templates, so this is included once for each, with:
//
//   TYPE          its name
//   Bits          the unsigned integer of its size
//   Lane          what it is computed in; unsigned for an integer, so that overflow wraps
//   for an integer, Exact: the integer as wide as Lane that has the type's signedness
//   for a float, FLOAT: f32 or f64, which Lane is; LARGEST, its largest finite value; and the
//                 functions widen_TYPE and narrow_TYPE
//
// The includer also defines Job, later_source, later_destination and AFTER_EACH_FOLD.

#define PASTE(left, right) left##right
#define JOIN(left, right) PASTE(left, right)
#define TYPED(prefix) JOIN(prefix, TYPE)
#define ELEMENT_BYTES ((u32)sizeof(Bits))
#define LANES (VECTOR_BYTES / ELEMENT_BYTES)
#define EACH_LANE UNROLL for (u32 lane = 0; lane < lanes; lane++)

#ifdef FLOAT

#define LaneBits JOIN(FLOAT, _bits)

// The two choices differ only for zeros and NaNs, where their union is -0 or a NaN. The greater
// takes the intersection of the signs instead.
INLINE Lane TYPED(extreme_)(Lane a, Lane b, bool greater) {
    Lane one_way = (greater ? a > b : a < b) ? a : b;
    Lane other_way = (greater ? b > a : b < a) ? b : a;
    LaneBits sign = (LaneBits)1 << (8 * sizeof(Lane) - 1);
    LaneBits one = JOIN(FLOAT, _to_bits)(one_way), other = JOIN(FLOAT, _to_bits)(other_way);
    LaneBits bits = (one | other) ^ (greater ? (one ^ other) & sign : 0);
    return JOIN(FLOAT, _from_bits)(bits);
}

INLINE Lane TYPED(quotient_)(Lane dividend, u32 divisor) {
    return JOIN(divide_, FLOAT)(dividend, divisor);
}

#else

INLINE Lane TYPED(widen_)(Bits bits) {
    u32 spare_bits = 8 * (u32)(sizeof(Lane) - sizeof(Bits));
    return (Lane)((Exact)((Lane)bits << spare_bits) >> spare_bits);
}

INLINE Bits TYPED(narrow_)(Lane value) { return (Bits)value; }

INLINE Lane TYPED(extreme_)(Lane a, Lane b, bool greater) {
    return (Lane)(greater ? max((Exact)a, (Exact)b) : min((Exact)a, (Exact)b));
}

// The sum wraps at the type's own width first.
INLINE Lane TYPED(quotient_)(Lane dividend, u32 divisor) {
    return (Lane)((Exact)TYPED(widen_)((Bits)dividend) / (Exact)divisor);
}

#endif

INLINE void TYPED(unpack_)(Lane *values, const Chunk *chunk, u32 lanes) {
    EACH_LANE values[lane] = TYPED(widen_)((Bits)get_lane(chunk, lane, ELEMENT_BYTES));
}

// Every thread takes the same branch, once for all of its lanes.
INLINE void TYPED(combine_)(Lane *folded, const Lane *next, u32 op, u32 lanes) {
    if (op == SUM) {
        EACH_LANE folded[lane] += next[lane];
    } else if (op == PROD) {
        EACH_LANE folded[lane] *= next[lane];
    } else if (op == MAX) {
        EACH_LANE folded[lane] = TYPED(extreme_)(folded[lane], next[lane], true);
#ifndef FLOAT
    } else if (op == AND) {
        EACH_LANE folded[lane] &= next[lane];
    } else if (op == OR) {
        EACH_LANE folded[lane] |= next[lane];
    } else if (op == XOR) {
        EACH_LANE folded[lane] ^= next[lane];
#endif
    } else {
        EACH_LANE folded[lane] = TYPED(extreme_)(folded[lane], next[lane], false);
    }
}

#include "average.h"

// Folds `lanes` elements from `first` on. It reads every source before it writes, and no other
// thread touches these elements, so a destination may be a source.
INLINE void TYPED(fold_)(const Job *job, u64 first, u32 lanes, bool is_average) {
    u64 offset = first * ELEMENT_BYTES;
    u32 bytes = lanes * ELEMENT_BYTES;
    Chunk chunk, ahead;
    Lane folded[LANES], next[LANES], spare[LANES];
    u64 exponents = EXPONENTS_OF(job->operand);

    // A load starts before the previous one is combined, so that their latencies overlap.
    load_chunk(&chunk, job->sources[0] + offset, bytes);
    if (job->source_count > 1) load_chunk(&ahead, job->sources[1] + offset, bytes);
    TYPED(unpack_)(folded, &chunk, lanes);
    if (is_average) TYPED(split_term_)(folded, spare, (i32)(exponents & 15), lanes);
    KEEP_ROLLED for (u32 index = 2; index <= job->source_count; index++) {
        TYPED(unpack_)(next, &ahead, lanes);
        if (index < job->source_count) load_chunk(&ahead, later_source(job, index) + offset, bytes);
        if (is_average) {
            Lane next_spare[LANES];
            exponents >>= 4;
            TYPED(split_term_)(next, next_spare, (i32)(exponents & 15), lanes);
            TYPED(combine_)(spare, next_spare, SUM, lanes);
        }
        TYPED(combine_)(folded, next, is_average ? SUM : job->op, lanes);
    }

    if (is_average) {
        TYPED(finish_average_)(folded, spare, DIVISOR_OF(job->operand), lanes);
    } else if (job->finish == DIVIDE) {
        EACH_LANE folded[lane] = TYPED(quotient_)(folded[lane], (u32)job->operand);
    } else if (job->finish == MULTIPLY) {
        Lane factor = TYPED(widen_)((Bits)job->operand);
        EACH_LANE folded[lane] *= factor;
    }

    bool is_partial = is_average && IS_PARTIAL(job->operand);
    EACH_LANE set_lane(&chunk, lane, ELEMENT_BYTES, TYPED(narrow_result_)(folded[lane], is_partial));
    store_chunk(&chunk, job->destinations[0] + offset, bytes);
    KEEP_ROLLED for (u32 index = 1; index < job->destination_count; index++) {
        store_chunk(&chunk, later_destination(job, index) + offset, bytes);
    }
}

// The elements are `head` single ones, then `vectors` aligned vectors, then single ones again.
// It is the share of one of `threads`.
INLINE void TYPED(fold_each_)(const Job *job, u64 count, u64 head, u64 vectors, u64 thread,
                              u64 threads, bool is_average) {
    u64 in_vectors = vectors * LANES;
    KEEP_ROLLED for (u64 vector = thread; vector < vectors; vector += threads) {
        TYPED(fold_)(job, head + vector * LANES, LANES, is_average);
    }
    u64 singles = count - in_vectors;
    KEEP_ROLLED for (u64 single = thread; single < singles; single += threads) {
        TYPED(fold_)(job, single < head ? single : single + in_vectors, 1, is_average);
    }
}

// An average has loops of its own, so that the other folds do not pay for it.
INLINE void TYPED(fold_all_)(const Job *job, u64 count, u64 head, u64 vectors, u64 thread,
                             u64 threads) {
    if (job->finish == AVERAGE) {
        TYPED(fold_each_)(job, count, head, vectors, thread, threads, true);
    } else {
        TYPED(fold_each_)(job, count, head, vectors, thread, threads, false);
    }
}

AFTER_EACH_FOLD

#undef TYPE
#undef Bits
#undef Lane
#undef Exact
#undef FLOAT
#undef LARGEST
