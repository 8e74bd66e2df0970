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

INLINE Lane TYPED(quotient_)(Lane dividend, u32 divisor, bool wraps) {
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

// With `wraps`, the sum wraps at the type's own width first.
INLINE Lane TYPED(quotient_)(Lane dividend, u32 divisor, bool wraps) {
    return (Lane)((Exact)(wraps ? TYPED(widen_)((Bits)dividend) : dividend) / (Exact)divisor);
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

INLINE void TYPED(store_)(const Job *job, const Chunk *chunk, u64 offset, u32 bytes) {
    store_chunk(chunk, job->destinations[0] + offset, bytes);
    KEEP_ROLLED for (u32 index = 1; index < job->destination_count; index++) {
        store_chunk(chunk, later_destination(job, index) + offset, bytes);
    }
}

#include "average.h"

// Folds `lanes` elements from `first` on. It reads every source before it writes, and no other
// thread touches these elements, so a destination may be a source. It gives up, with nothing
// written, on an average that leaves the type's range.
INLINE bool TYPED(try_fold_)(const Job *job, u64 first, u32 lanes) {
    u64 offset = first * ELEMENT_BYTES;
    u32 bytes = lanes * ELEMENT_BYTES;
    Chunk chunk, ahead;
    Lane folded[LANES], next[LANES];
    bool is_average = job->finish == AVERAGE;
    u64 exponents = is_average ? EXPONENTS_OF(job->operand) : 0;
    if (is_average && SUM_MAY_WRAP) return false;

    // A load starts before the previous one is combined, so that their latencies overlap.
    load_chunk(&chunk, job->sources[0] + offset, bytes);
    if (job->source_count > 1) load_chunk(&ahead, job->sources[1] + offset, bytes);
    TYPED(unpack_)(folded, &chunk, lanes);
    TYPED(scale_)(folded, (i32)(exponents & 15), lanes);
    KEEP_ROLLED for (u32 index = 2; index <= job->source_count; index++) {
        TYPED(unpack_)(next, &ahead, lanes);
        if (index < job->source_count) load_chunk(&ahead, later_source(job, index) + offset, bytes);
        exponents >>= 4;
        TYPED(scale_)(next, (i32)(exponents & 15), lanes);
        TYPED(combine_)(folded, next, job->op, lanes);
    }

    if (job->finish == MULTIPLY) {
        Lane factor = TYPED(widen_)((Bits)job->operand);
        EACH_LANE folded[lane] *= factor;
    } else if (job->finish != KEEP) {
        u32 divisor = is_average ? DIVISOR_OF(job->operand) : (u32)job->operand;
        if (!TYPED(divide_by_power_)(folded, divisor, lanes)) {
            EACH_LANE folded[lane] = TYPED(quotient_)(folded[lane], divisor, !is_average);
        }
        if (is_average && !TYPED(are_in_range_)(folded, lanes)) return false;
    }

    EACH_LANE set_lane(&chunk, lane, ELEMENT_BYTES, TYPED(narrow_)(folded[lane]));
    TYPED(store_)(job, &chunk, offset, bytes);
    return true;
}

INLINE void TYPED(fold_)(const Job *job, u64 first, u32 lanes) {
    if (TYPED(try_fold_)(job, first, lanes)) return;
    KEEP_ROLLED for (u32 lane = 0; lane < lanes; lane++) {
        u64 offset = (first + lane) * ELEMENT_BYTES;
        Chunk chunk;
        set_lane(&chunk, 0, ELEMENT_BYTES, TYPED(average_at_)(job, offset));
        TYPED(store_)(job, &chunk, offset, ELEMENT_BYTES);
    }
}

// The elements are `head` single ones, then `vectors` aligned vectors, then single ones again.
// It is the share of one of `threads`.
INLINE void TYPED(fold_all_)(const Job *job, u64 count, u64 head, u64 vectors, u64 thread,
                             u64 threads) {
    // These go an element at a time anyway, so neighbouring threads take neighbouring ones.
    if (job->finish == AVERAGE && SUM_MAY_WRAP) vectors = 0;
    u64 in_vectors = vectors * LANES;
    KEEP_ROLLED for (u64 vector = thread; vector < vectors; vector += threads) {
        TYPED(fold_)(job, head + vector * LANES, LANES);
    }
    u64 singles = count - in_vectors;
    KEEP_ROLLED for (u64 single = thread; single < singles; single += threads) {
        TYPED(fold_)(job, single < head ? single : single + in_vectors, 1);
    }
}

AFTER_EACH_FOLD

#undef TYPE
#undef Bits
#undef Lane
#undef Exact
#undef FLOAT
#undef LARGEST
#undef SUM_MAY_WRAP
