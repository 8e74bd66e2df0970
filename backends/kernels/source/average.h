// What an average adds to the fold of one type. `fold.h` includes it.
//
// Beside its sum, an average keeps a spare one, from which it recovers if the first overflows.

#ifdef FLOAT

#define POWER JOIN(power_of_two_, FLOAT)
// The sums of the other floats are far within the range of f32.
#define CAN_OVERFLOW (LARGEST > 1e30f)

// The spare term is the same, with headroom.
INLINE void TYPED(split_term_)(Lane *term, Lane *spare, i32 exponent, u32 lanes) {
    EACH_LANE spare[lane] = CAN_OVERFLOW ? term[lane] * POWER(exponent - HEADROOM) : 0;
    EACH_LANE term[lane] *= POWER(exponent);
}

INLINE bool TYPED(is_finite_)(Lane value) { return value * 0 == 0; }

INLINE void TYPED(finish_average_)(Lane *sum, const Lane *spare, u32 divisor, u32 lanes) {
    Lane factor[LANES];
    EACH_LANE {
        bool has_overflowed = CAN_OVERFLOW && !TYPED(is_finite_)(sum[lane]);
        sum[lane] = has_overflowed ? spare[lane] : sum[lane];
        factor[lane] = POWER(has_overflowed ? HEADROOM : 0);
    }
    if ((divisor & (divisor - 1)) == 0) {
        // The same bits as a division, and faster.
        Lane reciprocal = POWER((i32)clz(divisor) - 31);
        EACH_LANE sum[lane] *= reciprocal;
    } else {
        EACH_LANE sum[lane] = TYPED(quotient_)(sum[lane], divisor);
    }
    EACH_LANE {
        Lane result = CAN_OVERFLOW ? sum[lane] * factor[lane] : sum[lane];
        Lane within = result > LARGEST ? LARGEST : result < -LARGEST ? -LARGEST : result;
        sum[lane] = TYPED(is_finite_)(sum[lane]) ? within : result;
    }
}

// An 8-bit float saturates. Its infinity, which a partial result keeps, comes next after its largest.
INLINE Bits TYPED(narrow_result_)(Lane value, bool is_partial) {
    bool is_infinite = (value > LARGEST) | (value < -LARGEST);
    return (Bits)(TYPED(narrow_)(value) + (ELEMENT_BYTES == 1 && is_partial && is_infinite));
}

#else

// Lane holds the exact sum of a narrower type.
#define IS_NARROW (sizeof(Bits) < sizeof(Lane))
#define HALF (4 * (u32)sizeof(Lane))

// The spare term is the upper half.
INLINE void TYPED(split_term_)(Lane *term, Lane *spare, i32 exponent, u32 lanes) {
    EACH_LANE spare[lane] = IS_NARROW ? 0 : (Lane)((Exact)term[lane] >> HALF);
}

// Long division of the magnitude, in two digits.
INLINE Lane TYPED(exact_quotient_)(Lane wrapped, Lane upper_halves, u32 divisor) {
    Lane high = upper_halves + ((wrapped - (upper_halves << HALF)) >> HALF);
    Lane low_bits = ((Lane)1 << HALF) - 1, low = wrapped & low_bits;
    bool is_negative = (Exact)-1 < 1 && high >> (2 * HALF - 1) != 0;
    high = is_negative ? ~high + (low == 0) : high;
    low = is_negative ? (0 - low) & low_bits : low;
    Lane first = high / divisor, second = ((high - first * divisor) << HALF | low) / divisor;
    Lane magnitude = (first << HALF) + second;
    return is_negative ? 0 - magnitude : magnitude;
}

INLINE void TYPED(finish_average_)(Lane *sum, const Lane *spare, u32 divisor, u32 lanes) {
    EACH_LANE sum[lane] = IS_NARROW ? (Lane)((Exact)sum[lane] / (Exact)divisor)
                                    : TYPED(exact_quotient_)(sum[lane], spare[lane], divisor);
}

INLINE Bits TYPED(narrow_result_)(Lane value, bool is_partial) { return TYPED(narrow_)(value); }

#endif
