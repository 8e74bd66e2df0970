/* Times and checks an all-reduce through any library with NCCL's interface, made eagerly and from a
 * graph, and then on registered buffers, with ranks as threads. It needs no header, and loads
 * the driver itself.
 *
 *     nccl-race cuda|rocm LIBRARY [RANKS CARDS CALLS BYTES...]
 *
 * With only a library, it says by its status whether that loads. */

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_RANKS = 8, BATCHES = 5, FLOAT32 = 7, SUM = 0, NON_BLOCKING = 1, THREAD_LOCAL = 1, ANY_WAY = 4 };

static void *driver, *library, *comms[MOST_RANKS];
static int devices[MOST_RANKS], ranks, calls, size_count, is_hip;
static char **sizes;
static pthread_barrier_t barrier;

static void *find(void *in, const char *name) {
  void *function = dlsym(in, name);
  if (!function) fprintf(stderr, "error: %s\n", dlerror()), exit(1);
  return function;
}

static void check(int result, const char *name) {
  if (result) fprintf(stderr, "error: %s returned %d\n", name, result), exit(1);
}

/* Every argument here is an integer or a pointer, so one signature passes them all. */
typedef uintptr_t Word;
typedef int (*Entry)(Word, Word, Word, Word, Word, Word, Word);
#define CALL_WITH(in, name, a, b, c, d, e, f, g, ...)                                   \
  do {                                                                                  \
    static _Thread_local Entry entry;                                                   \
    if (!entry) entry = (Entry)find(in, name);                                          \
    check(entry((Word)(a), (Word)(b), (Word)(c), (Word)(d), (Word)(e), (Word)(f), (Word)(g)), name); \
  } while (0)
#define DRIVER(name, ...) CALL_WITH(driver, name, __VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
#define EITHER(cuda, hip, ...) DRIVER(is_hip ? #hip : #cuda, __VA_ARGS__)
#define GPU(name, ...) EITHER(cu##name, hip##name, __VA_ARGS__)
#define NCCL(name, ...) CALL_WITH(library, #name, __VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)

typedef struct {
  int rank;
  void *stream, *input, *output;
  size_t count;
} Case;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return 1e6 * time.tv_sec + 1e-3 * time.tv_nsec;
}

static void make_calls(const Case *it) {
  for (int call = 0; call < calls; call++) {
    NCCL(ncclAllReduce, it->input, it->output, it->count, FLOAT32, SUM, comms[it->rank], it->stream);
  }
}

/* Prints the quickest batch's time for a call. With no graph, the calls are eager. */
static void measure(const Case *it, void *graph, float *values, const char *title) {
  double best = 1e300;
  GPU(MemsetD32Async, it->output, 0, it->count, it->stream);
  for (int batch = 0; batch < BATCHES; batch++) {
    GPU(StreamSynchronize, it->stream);
    pthread_barrier_wait(&barrier);
    double start = now();
    if (graph) GPU(GraphLaunch, graph, it->stream);
    if (!graph) make_calls(it);
    GPU(StreamSynchronize, it->stream);
    double time = (now() - start) / calls;
    best = time < best ? time : best;
  }
  pthread_barrier_wait(&barrier);
  EITHER(cuMemcpyDtoH_v2, hipMemcpy, values, it->output, 4 * it->count, ANY_WAY);
  for (size_t index = 0; index < it->count; index++) {
    check(values[index] != (float)(ranks * (index % 1021) + ranks * (ranks - 1) / 2), "the comparison of a result");
  }
  if (it->rank == 0) printf("%zu %.2f us %s\n", 4 * it->count, best, title);
}

static void measure_graph(const Case *it, float *values, const char *title) {
  void *graph, *executable;
  EITHER(cuStreamBeginCapture_v2, hipStreamBeginCapture, it->stream, THREAD_LOCAL);
  make_calls(it);
  GPU(StreamEndCapture, it->stream, &graph);
  GPU(GraphInstantiateWithFlags, &executable, graph, 0);
  GPU(GraphDestroy, graph);
  measure(it, executable, values, title);
  GPU(GraphExecDestroy, executable);
}

static void *run_rank(void *argument) {
  Case it = {.rank = (int)(intptr_t)argument};
  void *context = NULL, *handles[2];
  if (!is_hip) DRIVER("cuDevicePrimaryCtxRetain", &context, devices[it.rank]);
  EITHER(cuCtxSetCurrent, hipSetDevice, is_hip ? (Word)devices[it.rank] : (Word)context);
  EITHER(cuStreamCreate, hipStreamCreateWithFlags, &it.stream, NON_BLOCKING);
  for (int size = 0; size < size_count; size++) {
    it.count = strtoull(sizes[size], NULL, 10) / 4;
    float *values = malloc(4 * it.count);
    check(!values, "malloc");
    for (size_t index = 0; index < it.count; index++) values[index] = (float)(index % 1021 + it.rank);
    NCCL(ncclMemAlloc, &it.input, 4 * it.count);
    NCCL(ncclMemAlloc, &it.output, 4 * it.count);
    if (is_hip) DRIVER("hipMemcpyAsync", it.input, values, 4 * it.count, ANY_WAY, it.stream);
    if (!is_hip) DRIVER("cuMemcpyHtoDAsync_v2", it.input, values, 4 * it.count, it.stream);
    measure(&it, NULL, values, "eager");
    measure_graph(&it, values, "graph");
    NCCL(ncclCommRegister, comms[it.rank], it.input, 4 * it.count, &handles[0]);
    NCCL(ncclCommRegister, comms[it.rank], it.output, 4 * it.count, &handles[1]);
    measure_graph(&it, values, "registered");
    for (int nth = 0; nth < 2; nth++) NCCL(ncclCommDeregister, comms[it.rank], handles[nth]);
    /* A free may wait for the other ranks' kernels, so they are all done first. */
    pthread_barrier_wait(&barrier);
    NCCL(ncclMemFree, it.input);
    NCCL(ncclMemFree, it.output);
    free(values);
  }
  EITHER(cuStreamDestroy_v2, hipStreamDestroy, it.stream);
  return NULL;
}

int main(int argc, char **argv) {
  is_hip = argc > 1 && strcmp(argv[1], "rocm") == 0;
  argc--, argv++;
  int cards = argc < 6 ? 0 : atoi(argv[3]);
  ranks = argc < 6 ? 0 : atoi(argv[2]);
  if (argc != 2 && (cards < 1 || ranks < 1 || ranks > MOST_RANKS)) {
    return fputs("usage: nccl-race cuda|rocm LIBRARY [RANKS CARDS CALLS BYTES...], with 1 to 8 ranks\n", stderr), 2;
  }
  /* RCCL brings the HIP that it was built for. */
  if ((library = dlopen(argv[1], RTLD_NOW))) {
    if (is_hip) driver = dlopen("libamdhip64.so.6", RTLD_NOW | RTLD_NOLOAD);
    if (!driver) driver = dlopen(is_hip ? "libamdhip64.so.7" : "libcuda.so.1", RTLD_NOW);
    if (!driver && is_hip) driver = dlopen("libamdhip64.so.6", RTLD_NOW);
  }
  if (!driver) return fprintf(stderr, "error: %s\n", dlerror()), 1;
  if (argc == 2) return 0;
  calls = atoi(argv[4]), sizes = argv + 5, size_count = argc - 5;
  for (int rank = 0; rank < ranks; rank++) devices[rank] = rank % cards;
  setvbuf(stdout, NULL, _IOLBF, 0);
  GPU(Init, 0);
  NCCL(ncclCommInitAll, comms, ranks, devices);
  pthread_t threads[MOST_RANKS];
  pthread_barrier_init(&barrier, NULL, ranks);
  for (intptr_t rank = 0; rank < ranks; rank++) {
    check(pthread_create(&threads[rank], NULL, run_rank, (void *)rank), "pthread_create");
  }
  for (int rank = 0; rank < ranks; rank++) pthread_join(threads[rank], NULL);
  for (int rank = 0; rank < ranks; rank++) NCCL(ncclCommDestroy, comms[rank]);
  return 0;
}
