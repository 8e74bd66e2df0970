/* A cell of the race: which call its name stands for, and what the call must give. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

/* Whose data a result holds. */
typedef enum { NOBODY, EACH, FOLD, ROOT, NEIGHBOUR } Source;

static const struct {
    const char *name;
    Source source;
    /* Whether the input has a part for each rank; only the root gets a result; counts change. */
    int scatters, to_root, is_uneven;
} SHAPES[KINDS] = {
    [ALL_REDUCE] = {"all_reduce", FOLD, 0, 0, 0},
    [ALL_GATHER] = {"all_gather", EACH, 0, 0, 0},
    [REDUCE_SCATTER] = {"reduce_scatter", FOLD, 1, 0, 0},
    [ALL_TO_ALL] = {"all_to_all", EACH, 1, 0, 0},
    [BROADCAST] = {"broadcast", ROOT, 0, 0, 0},
    [REDUCE] = {"reduce", FOLD, 0, 1, 0},
    [GATHER] = {"gather", EACH, 0, 1, 0},
    [SCATTER] = {"scatter", ROOT, 1, 0, 0},
    [BARRIER] = {"barrier", NOBODY, 0, 0, 0},
    [ALL_GATHER_V] = {"all_gather_v", EACH, 0, 0, 1},
    [ALL_TO_ALL_V] = {"all_to_all_v", EACH, 1, 0, 1},
    [SEND_RECV] = {"send_recv", NEIGHBOUR, 0, 0, 0},
    [PING_PONG] = {"ping_pong", NEIGHBOUR, 0, 0, 0},
    [PUT_SIGNAL] = {"put_signal", NEIGHBOUR, 0, 0, 0},
    [SPLIT] = {"split", NOBODY, 0, 0, 0},
};
static const char *const FORM_NAMES[FORMS] = {"blocking", "group", "stream", "async"};
static const char *const TYPE_NAMES[TYPES] = {"f32", "f64", "bf16", "i32", "i64", "u8"};
static const size_t WIDTHS[TYPES] = {4, 8, 2, 4, 8, 1};
static const char *const OPERATOR_NAMES[OPERATORS] = {"sum", "prod", "max", "min", "xor"};

typedef struct {
    const char *name;
    Call call;
    int is_fresh, wants_mean, is_busy;
    /* Bytes past a page boundary. */
    size_t send_offset, recv_offset;
    /* The largest part in elements, and one call's input in bytes. */
    size_t count, send_bytes;
    /* Calls so far, which decides uneven counts. */
    uint32_t step;
} Cell;

static int rank, ranks;

static void fail(const char *problem, const char *name) {
    fprintf(stderr, "rank %d: %s: %s\n", rank, name, problem);
    exit(1);
}

static int find(const char *word, const char *const names[], int count) {
    while (--count >= 0 && strcmp(word, names[count]) != 0) {}
    return count;
}

static Cell parse(const char *name) {
    Cell cell = {.name = name, .call = {.length = 1}};
    Call *call = &cell.call;
    char *words = strdup(name), *word = strtok(words, ",");
    while (word && call->kind < KINDS && strcmp(word, SHAPES[call->kind].name) != 0) call->kind++;
    if (!word || call->kind == KINDS) fail("unknown call", name);
    for (int nth; (word = strtok(NULL, ","));) {
        if ((nth = find(word, FORM_NAMES, FORMS)) >= 0) call->form = (Form)nth;
        else if ((nth = find(word, TYPE_NAMES, TYPES)) >= 0) call->type = (Type)nth;
        else if ((nth = find(word, OPERATOR_NAMES, OPERATORS)) >= 0) call->op = (Operator)nth;
        else if (strcmp(word, "in_place") == 0) call->in_place = 1;
        else if (strcmp(word, "fresh") == 0) cell.is_fresh = 1;
        else if (strcmp(word, "mean") == 0) cell.wants_mean = 1;
        else if (strcmp(word, "busy") == 0) cell.wants_mean = cell.is_busy = 1;
        else if (sscanf(word, "+%zu+%zu", &cell.send_offset, &cell.recv_offset) == 2) continue;
        else if (sscanf(word, "x%zu", &call->length) != 1 || call->length == 0) fail("unknown word", word);
    }
    free(words);
    if (call->in_place && call->kind != ALL_REDUCE && call->kind != ALL_GATHER && call->kind != ALL_TO_ALL)
        fail("only all_reduce, all_gather and all_to_all are timed in place", name);
    if (call->kind >= SEND_RECV && call->form != BLOCKING) fail("it has only one form", name);
    if (call->kind == PUT_SIGNAL && call->length > 1) fail("it cannot be repeated", name);
    if (call->kind == PING_PONG && ranks % 2) fail("it needs an even number of ranks", name);
    call->in_place |= call->kind == BROADCAST;
    call->to = call->kind == PING_PONG ? rank ^ 1 : (rank + 1) % ranks;
    call->from = call->kind == PING_PONG ? rank ^ 1 : (rank + ranks - 1) % ranks;
    return cell;
}

/* The elements that go from one rank to another: if uneven, from half of the largest part to all. */
static inline size_t part(const Cell *cell, int from, int to) {
    if (!SHAPES[cell->call.kind].is_uneven) return cell->count;
    uint32_t pair = (uint32_t)(from * ranks + (SHAPES[cell->call.kind].scatters ? to : 0));
    uint32_t hash = (cell->step * 0x9e3779b1u) ^ (pair * 0x85ebca6bu);
    hash = (hash ^ (hash >> 15)) * 0xc2b2ae35u;
    return cell->count - (size_t)((hash * (uint64_t)(cell->count / 2 + 1)) >> 32);
}

/* Inputs repeat after this many elements, so that filling and checking go at the speed of memory. */
enum { PERIOD = 251, WIDEST = 8 };

/* Small whole numbers, so that a result is exact in any order. */
static int64_t input(const Call *call, int owner, size_t index) {
    size_t limit = call->op == PROD ? 2 : WIDTHS[call->type] < 4 ? 13 : PERIOD;
    return (int64_t)((index * 7 + (size_t)owner * 13) % PERIOD % limit) + 1;
}

static int64_t fold(const Call *call, size_t index) {
    int64_t a = input(call, 0, index);
    for (int owner = 1; owner < ranks; owner++) {
        int64_t b = input(call, owner, index);
        int64_t results[OPERATORS] = {a + b, call->op == PROD ? a * b : 0, a > b ? a : b, a < b ? a : b, a ^ b};
        a = results[call->op];
    }
    return a;
}

enum { ALL_RANKS = -1 };

/* One period of a rank's input, or of the fold of all, from element `first` on. */
static void pattern(const Call *call, int owner, size_t first, char *bytes) {
    for (size_t i = 0; i < PERIOD; i++) {
        int64_t value = owner == ALL_RANKS ? fold(call, first + i) : input(call, owner, first + i);
        union { float f32; double f64; uint16_t bf16; int32_t i32; int64_t i64; uint8_t u8; } as = {.f32 = (float)value};
        switch (call->type) {
        case F64: as.f64 = (double)value; break;
        case BF16: as.bf16 = (uint16_t)(as.i32 >> 16); break;
        case I32: as.i32 = (int32_t)value; break;
        case I64: as.i64 = value; break;
        case U8: as.u8 = (uint8_t)value; break;
        default: break;
        }
        memcpy(bytes + i * WIDTHS[call->type], &as, WIDTHS[call->type]);
    }
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static int has_input(const Call *call) { return SHAPES[call->kind].source != ROOT || rank == call->root; }

/* Poisons the results, and writes the inputs. Each repeat of the call has other values. */
static void prepare(const Cell *cell) {
    const Call *call = &cell->call;
    size_t period = PERIOD * WIDTHS[call->type];
    char bytes[PERIOD * WIDEST];
    memset(call->recv, 0xff, call->length * call->stride);
    for (size_t nth = 0; nth < call->length && (has_input(call) || !call->in_place); nth++) {
        pattern(call, rank, nth, bytes);
        for (size_t at = 0; at < cell->send_bytes; at += period)
            memcpy(call->send + nth * call->stride + at, bytes, least(period, cell->send_bytes - at));
    }
}

/* Checks what came from one rank, or from all, and gives its end. */
static const char *verify_part(const Cell *cell, const char *result, int owner, size_t first) {
    const Call *call = &cell->call;
    size_t period = PERIOD * WIDTHS[call->type], size = part(cell, owner, rank) * WIDTHS[call->type];
    char bytes[PERIOD * WIDEST];
    for (int to = 0; to < rank && SHAPES[call->kind].scatters; to++) first += part(cell, owner, to);
    pattern(call, owner, first, bytes);
    for (size_t at = 0; at < size; at += period)
        if (memcmp(result + at, bytes, least(period, size - at)) != 0) fail("wrong result", cell->name);
    return result + size;
}

static void verify(const Cell *cell) {
    const Call *call = &cell->call;
    if (SHAPES[call->kind].to_root && rank != call->root) return;
    for (size_t nth = 0; nth < call->length; nth++) {
        const char *result = call->recv + nth * call->stride;
        switch (SHAPES[call->kind].source) {
        case NOBODY: break;
        case FOLD: verify_part(cell, result, ALL_RANKS, nth); break;
        case ROOT: verify_part(cell, result, call->root, nth); break;
        case NEIGHBOUR: verify_part(cell, result, call->from, nth); break;
        case EACH:
            for (int owner = 0; owner < ranks; owner++) result = verify_part(cell, result, owner, nth);
        }
    }
}
