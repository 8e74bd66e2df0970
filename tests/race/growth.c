/* What one thing costs when there is much of it.
 *
 *     growth group|queue|communicators|start|all_to_all|shrink COUNT
 *
 * Rank 0 prints the most that any rank took: seconds, KiB added to its peak resident memory, and
 * descriptors that it had open. The last three cases grow with the ranks, and ignore COUNT. */
#include <anyccl.h>
#include <dirent.h>
#include <signal.h>

#include "timing.h"

static anycclComm_t comm;
static int rank, ranks;
static size_t count;
/* One for each call or peer. Inputs are ones. */
static float *inputs, *results;
static double began, peak_before, costs[3];

static void require(int holds, const char *problem) {
    if (holds) return;
    fprintf(stderr, "rank %d: %s\n", rank, problem);
    exit(1);
}

static void check(anycclResult_t result) {
    if (result != anycclSuccess) require(0, anycclGetLastError(NULL));
}

static double peak_kib(void) {
    FILE *status = fopen("/proc/self/status", "r");
    require(status != NULL, "no descriptor is left");
    char line[256];
    double peak = 0;
    while (fgets(line, sizeof line, status) && sscanf(line, "VmHWM: %lf", &peak) != 1) {}
    fclose(status);
    return peak;
}

static void begin(void) {
    peak_before = peak_kib();
    began = microseconds();
}

static void end(void) {
    costs[0] = (microseconds() - began) / 1e6;
    costs[1] = peak_kib() - peak_before;
    DIR *folder = opendir("/proc/self/fd");
    require(folder != NULL, "no descriptor is left");
    costs[2] = -1;
    for (struct dirent *entry; (entry = readdir(folder));) costs[2] += entry->d_name[0] != '.';
    closedir(folder);
}

static void sum(size_t nth, anycclComm_t on, anycclStream_t stream) {
    check(anycclAllReduce(&inputs[nth], &results[nth], 1, anycclFloat, anycclSum, on, stream));
}

static void expect(size_t length, int value) {
    for (size_t nth = 0; nth < length; nth++) require(results[nth] == (float)value, "wrong result");
}

static void group(void) {
    check(anycclGroupStart());
    for (size_t nth = 0; nth < count; nth++) sum(nth, comm, NULL);
    check(anycclGroupEnd());
    end();
    expect(count, ranks);
}

/* The other ranks start only once rank 0 has queued all its calls, so none of those can end sooner. */
static void queue(void) {
    anycclComm_t other;
    anycclStream_t stream;
    check(anycclCommSplit(comm, 0, rank, &other, NULL));
    check(anycclStreamCreate(&stream, comm));
    check(anycclBarrier(other, NULL));
    begin();
    if (rank != 0) check(anycclBarrier(other, NULL));
    for (size_t nth = 0; nth < count; nth++) sum(nth, comm, stream);
    if (rank == 0) check(anycclBarrier(other, NULL));
    check(anycclStreamSynchronize(stream));
    end();
    expect(count, ranks);
    check(anycclStreamDestroy(stream));
    check(anycclCommDestroy(other));
}

static void communicators(void) {
    anycclComm_t *parts = calloc(count, sizeof *parts);
    require(parts != NULL, "out of memory");
    for (size_t nth = 0; nth < count; nth++) {
        check(anycclCommSplit(comm, 0, rank, &parts[nth], NULL));
        sum(nth, parts[nth], NULL);
    }
    end();
    expect(count, ranks);
    for (size_t nth = 0; nth < count; nth++) check(anycclCommDestroy(parts[nth]));
    free(parts);
}

static void all_to_all(void) {
    check(anycclAlltoAll(inputs, results, 1, anycclFloat, comm, NULL));
    end();
    expect((size_t)ranks, 1);
}

/* From the kill to the end of the first call without that rank. */
static void shrink(void) {
    anycclComm_t whole = comm;
    anycclResult_t result = anycclBarrier(whole, NULL);
    if (rank == ranks - 1) check(result), raise(SIGKILL);
    begin();
    require(anycclBarrier(whole, NULL) != anycclSuccess, "a barrier has passed without a rank");
    check(anycclCommShrink(whole, NULL, 0, &comm, NULL, ANYCCL_SHRINK_DEFAULT));
    sum(0, comm, NULL);
    end();
    expect(1, ranks - 1);
    check(anycclCommAbort(whole));
}

static const struct {
    const char *name;
    void (*run)(void);
} CASES[] = {{"group", group},           {"queue", queue},   {"communicators", communicators},
             {"all_to_all", all_to_all}, {"shrink", shrink}, {"start", NULL}};

int main(int argc, char **argv) {
    size_t nth = 0, cases = sizeof CASES / sizeof *CASES;
    while (argc == 3 && nth < cases && strcmp(argv[1], CASES[nth].name) != 0) nth++;
    require(argc == 3 && nth < cases, "usage: growth CASE COUNT");
    count = strtoull(argv[2], NULL, 10);

    begin();
    check(anycclCommInitFromEnv(&comm));
    end();
    check(anycclCommUserRank(comm, &rank));
    check(anycclCommCount(comm, &ranks));
    size_t length = count + (size_t)ranks;
    inputs = malloc(2 * length * sizeof *inputs);
    require(inputs != NULL, "out of memory");
    results = inputs + length;
    for (size_t i = 0; i < length; i++) inputs[i] = 1, results[i] = -1;
    if (CASES[nth].run) {
        check(anycclBarrier(comm, NULL));
        begin();
        CASES[nth].run();
    }
    check(anycclAllReduce(costs, costs, 3, anycclDouble, anycclMax, comm, NULL));
    if (rank == 0) printf("%.9f %.0f %.0f\n", costs[0], costs[1], costs[2]);
    check(anycclCommDestroy(comm));
    return 0;
}
