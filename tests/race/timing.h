/* The clock, and the bare cache-line exchange that shows how far apart two ranks' cores are. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BATCHES = 9, BATCH_MICROSECONDS = 10000, EXCHANGES = 500, PAGE = 4096 };

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static inline double median(double *times, int count) {
    qsort(times, (size_t)count, sizeof *times, ascending);
    return (times[(count - 1) / 2] + times[count / 2]) / 2;
}

typedef struct {
    _Alignas(128) atomic_uint count;
} Line;

/* `path` is a page of zeros, for two ranks with a core each. With "-" there is no exchange. */
static inline Line *map_lines(const char *path) {
    if (strcmp(path, "-") == 0) return NULL;
    Line *lines = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
    if (lines != MAP_FAILED) return lines;
    perror(path);
    exit(1);
}

/* The floor for a tiny message: each rank stores one cache line and waits for the other's. */
static inline double time_exchange(Line *lines, int rank) {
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
    return median(times, BATCHES);
}
