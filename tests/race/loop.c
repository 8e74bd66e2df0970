/* The one timing loop for every library.
 *
 *     loop FILE CELL BYTES [CELL BYTES...]
 *
 * A CELL is a call from cell.h, and any of these after commas, as in all_reduce,f64,max,fresh:
 *
 *     a form, a type, an operator   by default blocking, f32 and sum
 *     in_place
 *     xN      N calls, each on buffers of its own, and then one wait
 *     fresh   every cache line of the input is written before each call, within the time
 *     +S+R    the input starts S bytes into a page, and the result R
 *     mean    the mean of one long batch, in place of the median of several
 *     busy    the same, beside a process that spins on each of the rank's cores
 *
 * BYTES is the size of a call's larger buffer. For each pair that the library has a call for, rank 0
 * prints it and three times in microseconds: the cell, and a bare cache-line exchange before and
 * after. The exchange goes through FILE, unless that is "-". RACE_BATCH sets a batch's microseconds. */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cell.h"
#include "timing.h"

enum { LINE = 64, MEAN_MICROSECONDS = 250000, HOPELESS_MICROSECONDS = 200000, FEWEST_BATCHES = 3 };

static double batch_microseconds = BATCH_MICROSECONDS;

static inline void count_parts(Cell *cell) {
    Call *call = &cell->call;
    size_t sent = 0, received = 0;
    cell->step++;
    for (int peer = 0; peer < ranks; peer++) {
        call->sent.offsets[peer] = sent;
        call->received.offsets[peer] = received;
        sent += call->sent.counts[peer] = part(cell, rank, peer);
        received += call->received.counts[peer] = part(cell, peer, rank);
    }
    call->count = call->sent.counts[rank];
}

static inline void write_input(const Cell *cell) {
    for (size_t nth = 0; nth < cell->call.length; nth++) {
        volatile char *input = cell->call.send + nth * cell->call.stride;
        for (size_t at = 0; at < cell->send_bytes; at += LINE) input[at] = input[at];
    }
}

static inline void make(Cell *cell) {
    if (SHAPES[cell->call.kind].is_uneven) count_parts(cell);
    if (cell->is_fresh && has_input(&cell->call)) write_input(cell);
    library_call(&cell->call);
}

static void barrier(void) { library_call(&(Call){.kind = BARRIER, .length = 1}); }

static void check(Cell *cell, int root) {
    cell->call.root = root;
    prepare(cell);
    /* A put does not wait for its target. */
    barrier();
    make(cell);
    verify(cell);
}

/* The mean over the ranks, which all of them get, so that all choose the same number of calls. */
static double time_of(Cell *cell, long calls) {
    barrier();
    double start = microseconds();
    for (long i = 0; i < calls; i++) {
        /* The root rotates, so that no rank can run ahead. */
        if (++cell->call.root == ranks) cell->call.root = 0;
        make(cell);
    }
    float own = (float)(microseconds() - start), total;
    library_call(&(Call){.kind = ALL_REDUCE, .count = 1, .send = (char *)&own, .recv = (char *)&total, .length = 1});
    return (double)total / ranks;
}

/* It is kept for the next cell, since faulting pages in would take longer than timing them. */
typedef struct {
    void *memory;
    size_t bytes;
} Buffer;

static char *reserve(Buffer *buffer, size_t offset, size_t bytes) {
    if (buffer->bytes <= offset + bytes) {
        free(buffer->memory);
        buffer->bytes = offset + bytes + PAGE;
        if (posix_memalign(&buffer->memory, PAGE, buffer->bytes) != 0) fail("out of memory", "loop");
    }
    return (char *)buffer->memory + offset;
}

static void lay_out(Cell *cell, size_t bytes) {
    static Buffer inputs, results;
    Call *call = &cell->call;
    int scatters = SHAPES[call->kind].scatters, gathers = SHAPES[call->kind].source == EACH;
    size_t width = WIDTHS[call->type], parts = scatters || gathers ? (size_t)ranks : 1;
    call->count = cell->count = bytes < width * parts ? 1 : bytes / width / parts;
    call->stride = cell->count * width * parts;
    cell->send_bytes = scatters ? call->stride : cell->count * width;
    size_t all = call->length * call->stride;
    call->recv = call->kind == PUT_SIGNAL ? library_open_window(all) : reserve(&results, cell->recv_offset, all);
    if (!call->in_place) call->send = reserve(&inputs, cell->send_offset, all);
    else call->send = call->recv + (gathers && !scatters ? (size_t)rank * cell->send_bytes : 0);
}

/* They are in the rank's own session, as its data loaders would be. Gives their number. */
static int start_spinners(pid_t spinners[CPU_SETSIZE]) {
    cpu_set_t cores, one;
    int count = 0;
    pid_t parent = getpid();
    if (sched_getaffinity(0, sizeof cores, &cores) != 0) fail("cannot find its cores", "busy");
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (!CPU_ISSET(core, &cores)) continue;
        if ((spinners[count] = fork()) < 0) fail("cannot fork", "busy");
        if (spinners[count++] > 0) continue;
        CPU_ZERO(&one);
        CPU_SET(core, &one);
        sched_setaffinity(0, sizeof one, &one);
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(1);
        for (;;) {}
    }
    return count;
}

/* Microseconds for one call. */
static double time_calls(Cell *cell, Line *lines, double *before, double *after) {
    Kind kind = cell->call.kind;
    long calls = SHAPES[kind].source == ROOT || SHAPES[kind].to_root ? ranks : 1;
    double first, spent = 0, times[BATCHES];
    while ((first = time_of(cell, calls)) < (cell->wants_mean ? MEAN_MICROSECONDS : batch_microseconds))
        calls *= 2;
    /* A library that only spins takes seconds for a call when ranks outnumber cores. */
    int batches = 0, fewest = cell->wants_mean || first / (double)calls > HOPELESS_MICROSECONDS ? 1 : FEWEST_BATCHES;
    *before = time_exchange(lines, rank);
    while (batches < fewest || (batches < BATCHES && spent < BATCHES * batch_microseconds))
        spent += times[batches++] = time_of(cell, calls);
    *after = time_exchange(lines, rank);
    return (cell->wants_mean ? spent / batches : median(times, batches)) / (double)calls;
}

static void measure(const char *name, size_t bytes, Line *lines) {
    size_t arrays[4][ranks];
    Cell cell = parse(name);
    Kind kind = cell.call.kind;
    if (!library_has(&cell.call)) return;
    cell.call.sent = (Parts){arrays[0], arrays[1]};
    cell.call.received = (Parts){arrays[2], arrays[3]};
    lay_out(&cell, bytes);

    check(&cell, 0);
    pid_t spinners[CPU_SETSIZE];
    int spinning = cell.is_busy ? start_spinners(spinners) : 0;
    double before, after, time = time_calls(&cell, cell.is_busy ? NULL : lines, &before, &after);
    while (spinning-- > 0) {
        kill(spinners[spinning], SIGKILL);
        waitpid(spinners[spinning], NULL, 0);
    }
    check(&cell, ranks - 1);

    if (kind == PUT_SIGNAL) library_close_window();
    if (rank == 0) printf("%s %zu %.4f %.4f %.4f\n", name, bytes, time, before, after);
}

int main(int argc, char **argv) {
    const char *batch = getenv("RACE_BATCH");
    if (batch) batch_microseconds = atof(batch);
    library_start(&rank, &ranks);
    Line *lines = map_lines(argc > 1 ? argv[1] : "-");
    for (int arg = 2; arg + 1 < argc; arg += 2) measure(argv[arg], strtoull(argv[arg + 1], NULL, 10), lines);
    library_stop();
    return 0;
}
