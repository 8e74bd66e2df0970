// The floats that are computed in f32: their conversions, and division.

typedef u32 f32_bits;

#define F32_MAGNITUDE 0x7fffffffu
#define F32_INFINITY 0x7f800000u
#define F32_NAN 0x7fc00000u
#define POWER_OF_TWO(exponent) ((u32)((exponent) + 127) << 23)

INLINE float power_of_two_f32(i32 exponent) { return f32_from_bits(POWER_OF_TWO(exponent)); }

INLINE bool is_nan(float value) { return value != value; }

// The bits of the nearest value, ties to even. `value` is no NaN, and stops at `limit`.
INLINE u32 round_to_format(float value, u32 width, u32 mantissa_bits, u32 smallest_normal,
                           float limit) {
    u32 dropped_bits = 23 - mantissa_bits;
    u32 magnitude = min(f32_to_bits(value) & F32_MAGNITUDE, f32_to_bits(limit));
    u32 binade = max(magnitude & F32_INFINITY, smallest_normal);
    // The last place of `rounder` is that of the result, so the addition does the rounding.
    u32 rounder = binade + (dropped_bits << 23);
    u32 significand = f32_to_bits(f32_from_bits(magnitude) + f32_from_bits(rounder)) - rounder;
    // A normal significand's leading one carries into the exponent.
    u32 bits = significand + ((binade - smallest_normal) >> dropped_bits);
    return (f32_to_bits(value) >> 31) << (width - 1) | bits;
}

#ifdef __CUDACC__

INLINE float widen_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u32 round_to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE float divide_f32(float dividend, u32 divisor) { return __fdiv_rn(dividend, (float)divisor); }

#elif defined(__HIP__)

// LLVM would otherwise fuse a conversion with the arithmetic beside it, which can drop a rounding.
INLINE float opaque(float value) {
    asm("" : "+v"(value));
    return value;
}

INLINE float widen_f16(u16 bits) { return opaque(__builtin_bit_cast(_Float16, bits)); }
INLINE u32 round_to_f16(float value) { return __builtin_bit_cast(u16, (_Float16)opaque(value)); }
INLINE float divide_f32(float dividend, u32 divisor) { return dividend / (float)divisor; }

#else

INLINE float widen_f16(u16 bits) {
    u32 shifted = (u32)(bits & 0x7fff) << 13;
    u32 finite = f32_to_bits(f32_from_bits(shifted) * f32_from_bits(POWER_OF_TWO(127 - 15)));
    u32 magnitude = (bits & 0x7c00) == 0x7c00 ? shifted | F32_INFINITY : finite;
    return f32_from_bits(magnitude | (u32)(bits & 0x8000) << 16);
}

// The limit is the first power of two out of range, which encodes as infinity.
INLINE u32 round_to_f16(float value) {
    return round_to_format(value, 16, 10, POWER_OF_TWO(-14), 65536.0f);
}

// OpenCL's division may be 2.5 units in the last place off, so it only gives an estimate, which
// the exact remainder corrects. `divisor` is from 1 to 2^24.
INLINE float divide_f32(float dividend, u32 divisor) {
    u32 magnitude = f32_to_bits(dividend) & F32_MAGNITUDE;

    // Both significands get their leading one at bit 23.
    u32 field = magnitude >> 23;
    u32 numerator = field ? (magnitude & 0x7fffff) | 0x800000 : magnitude;
    u32 leading_zeros = clz(numerator) - 8;
    numerator <<= leading_zeros;
    u32 denominator = (divisor << clz(divisor)) >> 8;
    u32 is_below_one = numerator < denominator;
    numerator <<= is_below_one;
    i32 exponent = (i32)(max(field, 1u) - leading_zeros - (31 - clz(divisor)) - is_below_one);

    // 25 bits of quotient. The estimate is within 16, and is lowered so that the remainder is
    // positive. That is below 2^30, so the wrapping of its terms does no harm.
    u32 quotient = (u32)((float)numerator * (16777216.0f / (float)denominator)) - 32;
    u32 remainder = (numerator << 24) - quotient * denominator;
    u32 correction = remainder / denominator;
    quotient += correction;
    u32 is_inexact = remainder != correction * denominator;

    // One bit more records the remainder. A subnormal result drops more than those two.
    u32 exact = quotient << 1 | is_inexact;
    u32 dropped_bits = (u32)min(max(3 - exponent, 2), 27);
    u32 is_odd = (exact >> dropped_bits) & 1;
    u32 significand = (exact + (1u << (dropped_bits - 1)) - 1 + is_odd) >> dropped_bits;
    u32 bits = ((u32)max(exponent - 1, 0) << 23) + significand;

    if (magnitude == 0 || magnitude >= F32_INFINITY) bits = magnitude;
    return f32_from_bits((f32_to_bits(dividend) & ~F32_MAGNITUDE) | bits);
}

#endif

INLINE float widen_f32(u32 bits) { return f32_from_bits(bits); }
INLINE u32 narrow_f32(float value) { return is_nan(value) ? F32_NAN : f32_to_bits(value); }

INLINE u32 narrow_f16(float value) {
    u32 bits = round_to_f16(value);
    return is_nan(value) ? 0x7e00 : bits;
}

INLINE float widen_bf16(u16 bits) { return f32_from_bits((u32)bits << 16); }
INLINE u32 narrow_bf16(float value) {
    u32 bits = narrow_f32(value);
    return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

INLINE float widen_f8e5m2(u8 bits) { return widen_f16((u16)(bits << 8)); }
INLINE u32 narrow_f8e5m2(float value) {
    u32 bits = round_to_format(value, 8, 2, POWER_OF_TWO(-14), 57344.0f);
    return is_nan(value) ? 0x7e : bits;
}

// Goes through the f16 with the same fields, whose exponent's bias is greater by 8.
INLINE float widen_f8e4m3(u8 bits) {
    u32 magnitude = bits & 0x7f;
    // Only the NaN's magnitude, 0x7f, carries into the exponent's top bit.
    u32 nan_bit = (magnitude + 1) & 0x80;
    return widen_f16((u16)((bits & 0x80) << 8 | (magnitude | nan_bit) << 7)) * 256.0f;
}
INLINE u32 narrow_f8e4m3(float value) {
    u32 bits = round_to_format(value, 8, 3, POWER_OF_TWO(-6), 448.0f);
    return is_nan(value) ? 0x7f : bits;
}
