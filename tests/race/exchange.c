/* The floor for a tiny message: two threads, each pinned to a core, store one cache line and wait
 * for the other's. Prints the microseconds for one such exchange. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>

#include "timing.h"

enum { EXCHANGES = 200000 };

static struct {
    _Alignas(128) atomic_uint count;
} lines[2];

static int cores[2];
static double times[2][BATCHES];

static void *exchange(void *argument) {
    int self = argument != NULL;
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(cores[self], &own);
    if (sched_setaffinity(0, sizeof own, &own) != 0) exit(1);

    unsigned count = 0;
    for (int batch = 0; batch < BATCHES; batch++) {
        double start = microseconds();
        for (int i = 0; i < EXCHANGES; i++) {
            atomic_store_explicit(&lines[self].count, ++count, memory_order_release);
            while (atomic_load_explicit(&lines[!self].count, memory_order_acquire) < count) {}
        }
        times[self][batch] = (microseconds() - start) / EXCHANGES;
    }
    return NULL;
}

int main(void) {
    cpu_set_t allowed;
    int found = 0;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
    for (int core = 0; core < CPU_SETSIZE && found < 2; core++)
        if (CPU_ISSET(core, &allowed)) cores[found++] = core;
    pthread_t other;
    if (found < 2 || pthread_create(&other, NULL, exchange, &found) != 0) {
        fprintf(stderr, "the exchange needs two threads on two cores\n");
        return 1;
    }
    exchange(NULL);
    pthread_join(other, NULL);
    printf("%.4f\n", median(times[0]));
    return 0;
}
