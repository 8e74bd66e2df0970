// The folds of every type. COMMON_TYPES and F64_TYPE choose which.

#ifdef COMMON_TYPES

#include "floats.h"

#define TYPE i8
#define Bits u8
#define Wide u32
#define Exact i32
#include "fold.h"

#define TYPE u8
#define Bits u8
#define Wide u32
#define Exact u32
#include "fold.h"

#define TYPE i16
#define Bits u16
#define Wide u32
#define Exact i32
#include "fold.h"

#define TYPE u16
#define Bits u16
#define Wide u32
#define Exact u32
#include "fold.h"

#define TYPE i32
#define Bits u32
#define Wide u32
#define Exact i32
#include "fold.h"

#define TYPE u32
#define Bits u32
#define Wide u32
#define Exact u32
#include "fold.h"

#define TYPE i64
#define Bits u64
#define Wide u64
#define Exact i64
#include "fold.h"

// A copy is an OR of one source.
#define TYPE u64
#define BATCH_OP OR
#define Bits u64
#define Wide u64
#define Exact u64
#include "fold.h"

#define TYPE f8e4m3
#define Bits u8
#define Wide float
#define LARGEST 448.0f
#define FLOAT f32
#include "fold.h"

#define TYPE f8e5m2
#define Bits u8
#define Wide float
#define LARGEST 57344.0f
#define FLOAT f32
#include "fold.h"

#define TYPE f16
#define BATCH_OP SUM
#define Bits u16
#define Wide float
#define LARGEST 65504.0f
#define FLOAT f32
#include "fold.h"

#define TYPE bf16
#define BATCH_OP SUM
#define Bits u16
#define Wide float
#define LARGEST 0x1.fep127f
#define FLOAT f32
#include "fold.h"

#define TYPE f32
#define BATCH_OP SUM
#define Bits u32
#define Wide float
#define LARGEST 0x1.fffffep127f
#define FLOAT f32
#include "fold.h"

#endif

#ifdef F64_TYPE

typedef u64 f64_bits;

INLINE double widen_f64(u64 bits) { return f64_from_bits(bits); }
INLINE u64 narrow_f64(double value) {
    return value != value ? (u64)0x7ff8 << 48 : f64_to_bits(value);
}
INLINE double power_of_two_f64(i32 exponent) { return f64_from_bits((u64)(exponent + 1023) << 52); }
// Every language rounds this division correctly.
INLINE double divide_f64(double dividend, u32 divisor) { return dividend / (double)divisor; }

#define TYPE f64
#define Bits u64
#define Wide double
#define LARGEST 0x1.fffffffffffffp1023
#define FLOAT f64
#include "fold.h"

#endif
