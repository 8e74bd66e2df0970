/* The median of timed batches. */
#ifndef TIMING_H
#define TIMING_H

#include <stdlib.h>
#include <time.h>

enum { BATCHES = 9 };

static inline double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static inline int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static inline double median(double times[BATCHES]) {
    qsort(times, BATCHES, sizeof *times, ascending);
    return times[BATCHES / 2];
}

#endif
