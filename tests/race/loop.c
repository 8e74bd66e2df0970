/* The one timing loop for every library.
 *
 *     loop FILE COLLECTIVE BYTES [COLLECTIVE BYTES...]
 *
 * BYTES is the size of the larger buffer. For each pair, rank 0 prints it and three times in
 * microseconds: a call, and a bare cache-line exchange before and after. The exchange goes through
 * FILE, a page of zeros, between two ranks with a core each. With "-" there is none. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "library.h"

enum { BATCHES = 9, BATCH_MICROSECONDS = 10000, EXCHANGES = 5000, PAGE = 4096, POISON = -1 };

typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, COLLECTIVES } Collective;
static const char *const NAMES[] = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all",
                                    "broadcast"};

typedef struct {
    Collective collective;
    size_t count, send_count, recv_count;
    float *send, *recv;
} Cell;

static int rank, ranks;

static void fail(const char *problem, const char *name) {
    fprintf(stderr, "rank %d: %s: %s\n", rank, name, problem);
    exit(1);
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double median(double times[BATCHES]) {
    qsort(times, BATCHES, sizeof *times, ascending);
    return times[BATCHES / 2];
}

typedef struct {
    _Alignas(128) atomic_uint count;
} Line;

static Line *map_lines(const char *path) {
    if (strcmp(path, "-") == 0) return NULL;
    Line *lines = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
    if (lines == MAP_FAILED || ranks != 2) fail("cannot exchange through it", path);
    return lines;
}

/* The floor for a tiny message: each rank stores one cache line and waits for the other's. */
static double time_exchange(Line *lines) {
    if (lines == NULL) return 0;
    unsigned count = atomic_load(&lines[rank].count);
    double times[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        double start = microseconds();
        for (int i = 0; i < EXCHANGES; i++) {
            atomic_store_explicit(&lines[rank].count, ++count, memory_order_release);
            while (atomic_load_explicit(&lines[!rank].count, memory_order_acquire) < count) {}
        }
        times[batch] = (microseconds() - start) / EXCHANGES;
    }
    return median(times);
}

/* Small whole numbers, so that a sum is exact in any order. */
static float input(int owner, size_t index) { return (float)((index * 7 + (size_t)owner * 13) % 251); }

static float sum(size_t index) {
    float total = 0;
    for (int owner = 0; owner < ranks; owner++) total += input(owner, index);
    return total;
}

static float expected(const Cell *cell, size_t index, int root) {
    size_t own_part = (size_t)rank * cell->count;
    int owner = (int)(index / cell->count);
    switch (cell->collective) {
    case ALL_REDUCE: return sum(index);
    case ALL_GATHER: return input(owner, index % cell->count);
    case REDUCE_SCATTER: return sum(own_part + index);
    case ALL_TO_ALL: return input(owner, own_part + index % cell->count);
    default: return input(root, index);
    }
}

static inline void call(const Cell *cell, int root) {
    switch (cell->collective) {
    case ALL_REDUCE: library_all_reduce(cell->send, cell->recv, cell->count); break;
    case ALL_GATHER: library_all_gather(cell->send, cell->recv, cell->count); break;
    case REDUCE_SCATTER: library_reduce_scatter(cell->send, cell->recv, cell->count); break;
    case ALL_TO_ALL: library_all_to_all(cell->send, cell->recv, cell->count); break;
    default: library_broadcast(cell->recv, cell->count, root);
    }
}

static void check(const Cell *cell, int root) {
    int holds_input = cell->collective == BROADCAST && rank == root;
    for (size_t i = 0; i < cell->recv_count; i++) cell->recv[i] = holds_input ? input(rank, i) : POISON;
    call(cell, root);
    for (size_t i = 0; i < cell->recv_count; i++)
        if (cell->recv[i] != expected(cell, i, root)) fail("wrong result", NAMES[cell->collective]);
}

/* The mean over the ranks, which all of them get, so that all choose the same number of calls. */
static double time_of(const Cell *cell, long calls) {
    library_barrier();
    double start = microseconds();
    /* A broadcast's root rotates, so that no rank can run ahead. */
    int root = 0;
    for (long i = 0; i < calls; i++) {
        call(cell, root);
        if (++root == ranks) root = 0;
    }
    float own = (float)(microseconds() - start), total;
    library_all_reduce(&own, &total, 1);
    return (double)total / ranks;
}

static float *allocate(size_t count) {
    void *memory;
    if (posix_memalign(&memory, PAGE, count * sizeof(float)) != 0) fail("out of memory", "loop");
    return memory;
}

static void measure(Collective collective, size_t bytes, Line *lines) {
    size_t whole = bytes / sizeof(float);
    int has_parts = collective != ALL_REDUCE && collective != BROADCAST;
    Cell cell = {.collective = collective, .count = has_parts ? whole / (size_t)ranks : whole};
    if (cell.count == 0) cell.count = 1;
    if (has_parts || whole == 0) whole = cell.count * (has_parts ? (size_t)ranks : 1);
    cell.send_count = collective == ALL_GATHER ? cell.count : whole;
    cell.recv_count = collective == REDUCE_SCATTER ? cell.count : whole;
    cell.send = allocate(cell.send_count);
    cell.recv = allocate(cell.recv_count);
    for (size_t i = 0; i < cell.send_count; i++) cell.send[i] = input(rank, i);

    check(&cell, 0);
    long calls = ranks;
    while (time_of(&cell, calls) < BATCH_MICROSECONDS) calls *= 2;
    double before = time_exchange(lines), times[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) times[batch] = time_of(&cell, calls) / (double)calls;
    double after = time_exchange(lines);
    check(&cell, ranks - 1);

    free(cell.send);
    free(cell.recv);
    if (rank == 0) printf("%s %zu %.4f %.4f %.4f\n", NAMES[collective], bytes, median(times), before, after);
}

int main(int argc, char **argv) {
    library_start(&rank, &ranks);
    Line *lines = map_lines(argc > 1 ? argv[1] : "-");
    for (int arg = 2; arg + 1 < argc; arg += 2) {
        Collective collective = 0;
        while (collective < COLLECTIVES && strcmp(argv[arg], NAMES[collective]) != 0) collective++;
        if (collective == COLLECTIVES) fail("unknown collective", argv[arg]);
        measure(collective, strtoull(argv[arg + 1], NULL, 10), lines);
    }
    library_stop();
    return 0;
}
