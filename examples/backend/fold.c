/* The arithmetic that every backend owes, one element at a time, on a little-endian CPU. */

#include "fold.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

typedef struct {
  size_t bytes;
  bool is_signed;
  /* For floats: `mantissa` is 0 in an integer. `largest` and `nan` are bit patterns. */
  int mantissa, bias;
  uint64_t largest, nan;
} Type;

static const Type TYPES[] = {
    [ANYCCL_TYPE_I8] = {.bytes = 1, .is_signed = true},
    [ANYCCL_TYPE_I16] = {.bytes = 2, .is_signed = true},
    [ANYCCL_TYPE_I32] = {.bytes = 4, .is_signed = true},
    [ANYCCL_TYPE_I64] = {.bytes = 8, .is_signed = true},
    [ANYCCL_TYPE_U8] = {.bytes = 1},
    [ANYCCL_TYPE_U16] = {.bytes = 2},
    [ANYCCL_TYPE_U32] = {.bytes = 4},
    [ANYCCL_TYPE_U64] = {.bytes = 8},
    [ANYCCL_TYPE_F8E4M3] = {1, true, 3, 7, 0x7e, 0x7f},
    [ANYCCL_TYPE_F8E5M2] = {1, true, 2, 15, 0x7b, 0x7e},
    [ANYCCL_TYPE_F16] = {2, true, 10, 15, 0x7bff, 0x7e00},
    [ANYCCL_TYPE_BF16] = {2, true, 7, 127, 0x7f7f, 0x7fc0},
    [ANYCCL_TYPE_F32] = {4, true, 23, 127, 0x7f7fffff, 0x7fc00000},
    [ANYCCL_TYPE_F64] = {8, true, 52, 1023, 0x7fefffffffffffff, 0x7ff8000000000000},
};

static uint64_t sign_bit(const Type *type) { return (uint64_t)1 << (8 * type->bytes - 1); }

static uint64_t load(const Type *type, const void *source, size_t index) {
  uint64_t bits = 0;
  memcpy(&bits, (const char *)source + index * type->bytes, type->bytes);
  return bits;
}

/* Wraps an integer to its type's width, and extends it again. */
static uint64_t wrap(const Type *type, uint64_t value) {
  uint64_t sign = sign_bit(type), low = value & (2 * sign - 1);
  return type->is_signed ? (low ^ sign) - sign : low;
}

static uint64_t fold_integers(const anycclBackendFold_t *fold, const Type *type, size_t index) {
  uint64_t a = wrap(type, load(type, fold->sources[0], index));
  for (size_t s = 1; s < fold->source_count; s++) {
    uint64_t b = wrap(type, load(type, fold->sources[s], index));
    bool below = type->is_signed ? (int64_t)a < (int64_t)b : a < b;
    switch (fold->op) {
      case ANYCCL_OP_SUM: a += b; break;
      case ANYCCL_OP_PROD: a *= b; break;
      case ANYCCL_OP_MAX: a = below ? b : a; break;
      case ANYCCL_OP_MIN: a = below ? a : b; break;
      case ANYCCL_OP_AND: a &= b; break;
      case ANYCCL_OP_OR: a |= b; break;
      case ANYCCL_OP_XOR: a ^= b; break;
    }
  }
  if (fold->finish == ANYCCL_FINISH_MULTIPLY) return a * fold->operand;
  if (fold->finish == ANYCCL_FINISH_KEEP) return a;
  a = wrap(type, a);
  return type->is_signed ? (uint64_t)((int64_t)a / (int64_t)fold->operand) : a / fold->operand;
}

static double widen(const Type *type, uint64_t bits) {
  uint64_t one = (uint64_t)1 << type->mantissa, magnitude = bits & (sign_bit(type) - 1);
  int exponent = (int)(magnitude >> type->mantissa), unit = 1 - type->bias - type->mantissa;
  double value;
  if (magnitude > type->largest) {
    value = magnitude % one == 0 ? INFINITY : NAN;
  } else if (exponent == 0) {
    value = ldexp((double)magnitude, unit);
  } else {
    value = ldexp((double)(one + magnitude % one), unit + exponent - 1);
  }
  return bits & sign_bit(type) ? -value : value;
}

/* Rounds to nearest even. The 8-bit floats saturate, where the others overflow to infinity. */
static uint64_t narrow(const Type *type, double value) {
  if (isnan(value)) return type->nan;
  uint64_t limit = type->largest + (type->bytes > 1), bits = limit;
  if (!isinf(value)) {
    int lowest = 1 - type->bias, exponent = value == 0 ? lowest : ilogb(value);
    if (exponent < lowest) exponent = lowest;
    bits = (uint64_t)rint(ldexp(fabs(value), type->mantissa - exponent));
    bits += (uint64_t)(exponent - lowest) << type->mantissa;
  }
  return (bits < limit ? bits : limit) | (signbit(value) ? sign_bit(type) : 0);
}

/* All but f64 compute in f32. Rounding one double operation to float gives the same bits. */
static double rounded(const Type *type, double value) {
  return type->bytes == 8 ? value : (float)value;
}

static uint64_t fold_floats(const anycclBackendFold_t *fold, const Type *type, size_t index) {
  double a = widen(type, load(type, fold->sources[0], index));
  for (size_t s = 1; s < fold->source_count; s++) {
    double b = widen(type, load(type, fold->sources[s], index));
    if (isnan(a) || isnan(b)) return type->nan;
    bool below = a < b || (a == b && signbit(a));
    switch (fold->op) {
      case ANYCCL_OP_SUM: a = rounded(type, a + b); break;
      case ANYCCL_OP_PROD: a = rounded(type, a * b); break;
      case ANYCCL_OP_MAX: a = below ? b : a; break;
      case ANYCCL_OP_MIN: a = below ? a : b; break;
    }
  }
  if (fold->finish == ANYCCL_FINISH_DIVIDE) a /= (double)fold->operand;
  if (fold->finish == ANYCCL_FINISH_MULTIPLY) a *= widen(type, fold->operand);
  return narrow(type, rounded(type, a));
}

/* An average's operand. */
static int divisor_of(const anycclBackendFold_t *fold) { return fold->operand & 0x7fff; }
static bool is_partial(const anycclBackendFold_t *fold) { return fold->operand & 0x8000; }
static int exponent_of(const anycclBackendFold_t *fold, size_t source) {
  return source < 12 ? fold->operand >> (16 + 4 * source) & 15 : 0;
}

static uint64_t average_integers(const anycclBackendFold_t *fold, const Type *type, size_t index) {
  __extension__ __int128 sum = 0;
  for (size_t s = 0; s < fold->source_count; s++) {
    uint64_t term = wrap(type, load(type, fold->sources[s], index));
    if (type->is_signed) sum += (int64_t)term;
    if (!type->is_signed) sum += term;
  }
  return (uint64_t)(sum / divisor_of(fold));
}

static double scaled_sum(const anycclBackendFold_t *fold, const Type *type, size_t index, int by) {
  double sum = -0.0;
  for (size_t s = 0; s < fold->source_count; s++) {
    double term = widen(type, load(type, fold->sources[s], index));
    sum = rounded(type, sum + rounded(type, ldexp(term, exponent_of(fold, s) + by)));
  }
  return sum;
}

static uint64_t average_floats(const anycclBackendFold_t *fold, const Type *type, size_t index) {
  double sum = scaled_sum(fold, type, index, 0), largest = widen(type, type->largest);
  int headroom = isfinite(sum) ? 0 : 20;
  if (headroom) sum = scaled_sum(fold, type, index, -headroom);
  double result = ldexp(rounded(type, sum / divisor_of(fold)), headroom);
  if (isfinite(sum) && fabs(result) > largest) result = copysign(largest, result);
  /* An 8-bit float's infinity comes next after its largest value. */
  return narrow(type, result) + (type->bytes == 1 && isinf(result) && is_partial(fold));
}

void run_fold(const anycclBackendFold_t *fold) {
  const Type *type = &TYPES[fold->data_type];
  /* Each element is read from every source before it is written, so a fold can be in place. */
  for (size_t index = 0; index < fold->count; index++) {
    uint64_t bits = fold->finish == ANYCCL_FINISH_AVERAGE
                        ? (type->mantissa ? average_floats : average_integers)(fold, type, index)
                        : (type->mantissa ? fold_floats : fold_integers)(fold, type, index);
    for (size_t d = 0; d < fold->destination_count; d++) {
      memcpy((char *)fold->destinations[d] + index * type->bytes, &bits, type->bytes);
    }
  }
}
