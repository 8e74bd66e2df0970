/* Two ranks on library-allocated memory, beside bare loops on the same bytes.
 *
 *     shared FILE BYTES...
 *
 * Rank 0 prints rows as loop.c does, after "anyccl", or "floor" for the fastest bare loop. They take
 * turns, batch by batch. */
#include <anyccl.h>
#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "timing.h"

enum { MOST_LOOPS = 4 };

static anycclComm_t comm;
static anycclWindow_t window;
static int rank, uses_buffers;
static size_t count;
static Line *lines;
/* By rank. */
static atomic_ulong *flags[2];
static float *inputs[2], *outputs[2];
static unsigned long steps, signals;

static void require(int holds, const char *problem) {
    if (holds) return;
    fprintf(stderr, "rank %d: %s\n", rank, problem);
    exit(1);
}

static inline void check(anycclResult_t result) {
    if (result != anycclSuccess) require(0, anycclGetLastError(NULL));
}

static inline void post(void) { atomic_store_explicit(flags[!rank], steps, memory_order_release); }

static inline void await(void) {
    while (atomic_load_explicit(flags[rank], memory_order_acquire) < steps) {}
}

static void bare_ping_pong(void) {
    steps++;
    if (rank == 0) post();
    await();
    if (rank == 1) post();
}

/* The receiver reads what was put, so that those bytes travel too. */
static void put_ping_pong(void) {
    unsigned long number = ++signals;
    if (rank == 0) check(anycclPutSignal(&number, sizeof number, 1, window, PAGE, 0, NULL));
    check(anycclWaitSignal(window, 0, number, NULL));
    require(*(volatile unsigned long *)inputs[rank] == number, "wrong payload");
    if (rank == 1) check(anycclPutSignal(&number, sizeof number, 0, window, PAGE, 0, NULL));
}

static void meet(void) {
    steps++;
    post();
    await();
}

/* Each rank reads both inputs whole. */
static void bare_pull(void) {
    const float *restrict a = inputs[0], *restrict b = inputs[1];
    float *restrict own = outputs[rank];
    meet();
    for (size_t i = 0; i < count; i++) own[i] = a[i] + b[i];
    meet();
}

/* Each rank sums its half into both outputs. */
static void bare_push(void) {
    const float *restrict a = inputs[0], *restrict b = inputs[1];
    float *restrict own = outputs[rank], *restrict other = outputs[!rank];
    meet();
    for (size_t i = rank * count / 2; i < (rank + 1) * count / 2; i++) own[i] = other[i] = a[i] + b[i];
    meet();
}

/* The same, past the cache. */
static void bare_stream(void) {
#ifdef __SSE2__
    meet();
    for (size_t line = rank * count / 2; line < (rank + 1) * count / 2; line += 16) {
        __m128 sums[4];
        for (int i = 0; i < 4; i++)
            sums[i] = _mm_add_ps(_mm_load_ps(inputs[0] + line + 4 * i), _mm_load_ps(inputs[1] + line + 4 * i));
        for (int to = 0; to < 2; to++)
            for (int i = 0; i < 4; i++) _mm_stream_ps(outputs[to] + line + 4 * i, sums[i]);
    }
    _mm_sfence();
    meet();
#else
    bare_push();
#endif
}

static void all_reduce(void) {
    check(anycclAllReduce(inputs[rank], outputs[rank], count, anycclFloat, anycclSum, comm, NULL));
}

typedef void Loop(void);

/* As a program would, between calls. Otherwise a bare loop's cache lines never change cores. */
static void write_input_and_read_output(void) {
    volatile float *input = inputs[rank], *output = outputs[rank];
    for (size_t line = 0; line < count; line += 16) {
        input[line] = input[line];
        (void)output[line];
    }
}

static double time_of(Loop *loop, long calls) {
    check(anycclBarrier(comm, NULL));
    double start = microseconds();
    for (long i = 0; i < calls; i++) {
        if (uses_buffers) write_input_and_read_output();
        loop();
    }
    double time = microseconds() - start;
    check(anycclAllReduce(&time, &time, 1, anycclDouble, anycclAvg, comm, NULL));
    return time;
}

/* The first loop is anyccl's. */
static void race(const char *name, size_t bytes, Loop *const loops[], int loop_count) {
    double times[MOST_LOOPS][BATCHES], floor = 1e300;
    long calls = 1;
    while (time_of(loops[0], calls) < BATCH_MICROSECONDS) calls *= 2;
    double before = time_exchange(lines, rank);
    for (int batch = 0; batch < BATCHES; batch++)
        for (int nth = 0; nth < loop_count; nth++) {
            /* Each loop leaves the caches in its own way. */
            loops[nth]();
            times[nth][batch] = time_of(loops[nth], calls) / (double)calls;
        }
    double after = time_exchange(lines, rank);
    for (int nth = 1; nth < loop_count; nth++)
        if (median(times[nth], BATCHES) < floor) floor = median(times[nth], BATCHES);
    if (rank != 0) return;
    printf("anyccl %s %zu %.4f %.4f %.4f\n", name, bytes, median(times[0], BATCHES), before, after);
    printf("floor %s %zu %.4f %.4f %.4f\n", name, bytes, floor, before, after);
}

/* The bare loops need each other's addresses, which a window gives. */
static void share(size_t bytes) {
    void *memory;
    check(anycclMemAlloc(&memory, PAGE + 2 * bytes, comm));
    memset(memory, 0, PAGE + 2 * bytes);
    check(anycclWindowRegister(&window, memory, PAGE + 2 * bytes, comm));
    check(anycclMemFree(memory, comm));
    count = bytes / sizeof(float);
    steps = 0;
    for (int owner = 0; owner < 2; owner++) {
        check(anycclWindowPeerPointer(window, owner, &memory));
        flags[owner] = memory;
        inputs[owner] = (float *)((char *)memory + PAGE);
        outputs[owner] = inputs[owner] + count;
    }
    check(anycclWindowBarrier(window, NULL));
}

int main(int argc, char **argv) {
    Loop *const ping_pongs[] = {put_ping_pong, bare_ping_pong};
    Loop *const sums[MOST_LOOPS] = {all_reduce, bare_pull, bare_push, bare_stream};
    check(anycclCommInitFromEnv(&comm));
    check(anycclCommUserRank(comm, &rank));

    lines = map_lines(argc > 1 ? argv[1] : "-");

    share(PAGE);
    race("ping_pong", sizeof signals, ping_pongs, 2);
    check(anycclWindowDestroy(window));
    for (int arg = 2; arg < argc; arg++) {
        size_t bytes = strtoull(argv[arg], NULL, 10);
        require(bytes > 0 && bytes % 128 == 0, "a size is not a multiple of 128");
        share(bytes);
        for (size_t i = 0; i < count; i++) inputs[rank][i] = (float)(i % 251 * (size_t)(rank + 1));
        race("all_reduce", bytes, sums, MOST_LOOPS);
        uses_buffers = 1;
        race("all_reduce_in_use", bytes, sums, MOST_LOOPS);
        uses_buffers = 0;
        for (int nth = 0; nth < MOST_LOOPS; nth++) {
            memset(outputs[rank], 0xff, bytes);
            sums[nth]();
            for (size_t i = 0; i < count; i++) require(outputs[rank][i] == (float)(i % 251 * 3), "wrong sum");
        }
        check(anycclWindowDestroy(window));
    }
    check(anycclCommDestroy(comm));
    return 0;
}
