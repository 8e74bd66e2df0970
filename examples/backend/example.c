/* A whole anyccl backend: one device, whose memory is the heap and whose streams are threads.
 *
 *   cc -O2 -shared -fPIC -fvisibility=hidden -pthread $(pkg-config --cflags anyccl) \
 *     example.c fold.c -lm -o libanyccl_backend_example.so
 */

#define _POSIX_C_SOURCE 200809L

#include <anyccl_backend.h>
#include <fenv.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "fold.h"

#define OK ANYCCL_BACKEND_OK

typedef struct Stream Stream;

/* A place in a stream: after so many jobs. With no stream, it has been reached. An event is one. */
typedef struct {
  Stream *stream;
  uint64_t jobs;
} Point;

typedef struct Job {
  enum { COPY, FOLD, SIGNAL, WAIT_COUNTER, WAIT_POINT } kind;
  struct Job *next;
  void *to;
  const void *from;
  size_t bytes;
  uint32_t value;
  Point point;
  anycclBackendFold_t fold; /* It owns its lists. */
} Job;

struct Stream {
  Job *first, *last;
  uint64_t submitted, passed;
  bool aborted;
  int handles; /* With none left, the thread finishes the queue and ends. */
  int holders; /* The thread and the points. With none left, the stream is freed. */
};

/* One lock guards every stream and event, and `changed` announces any change to them. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static __thread const char *error_text;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
static void await_change(void) { pthread_cond_wait(&changed, &mutex); }
static void announce(void) { pthread_cond_broadcast(&changed); }

static const char *last_error(void) { return error_text; }

static uint32_t fail(uint32_t status, const char *text) {
  error_text = text;
  return status;
}

static uint32_t no_memory(void) { return fail(ANYCCL_BACKEND_OUT_OF_MEMORY, "the heap is full"); }

/* Devices and memory */

static uint32_t device_count(void *context, size_t *count) {
  *count = 1;
  return OK;
}

static uint32_t device_info(void *context, size_t index, anycclBackendInfo_t *info) {
  FILE *boot = fopen("/proc/sys/kernel/random/boot_id", "re");
  size_t got = boot ? fread(info->uuid, sizeof info->uuid, 1, boot) : 0;
  if (boot) fclose(boot);
  if (!got) return fail(ANYCCL_BACKEND_UNAVAILABLE, "cannot read this machine's boot id");
  strcpy(info->name, "Example device");
  info->memory_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
  return OK;
}

static uint32_t open_device(void *context, size_t index, void **device) {
  *device = NULL; /* This device has no state. */
  return OK;
}

static uint32_t close_device(void *device) { return OK; }

static uint32_t allocate(void *device, size_t bytes, uint32_t kind, void **ptr) {
  return posix_memalign(ptr, 256, bytes) ? no_memory() : OK;
}

static uint32_t deallocate(void *device, void *ptr, uint32_t kind) {
  free(ptr);
  return OK;
}

static uint32_t locate(void *device, const void *ptr, uint32_t *location) {
  *location = ANYCCL_LOCATION_SHARED;
  return OK;
}

static uint32_t map_host(void *device, void *ptr, size_t bytes, void **mapped) {
  *mapped = ptr;
  return OK;
}

static uint32_t unmap_host(void *device, void *ptr) { return OK; }

/* Points, and a stream's thread. All of these run under the lock. */

static Point hold(Point point) {
  if (point.stream) point.stream->holders++;
  return point;
}

static void release(Stream *stream) {
  if (stream && --stream->holders == 0) free(stream);
}

static Point end_of(Stream *stream) { return (Point){stream, stream->submitted}; }

static bool is_reached(Point point) { return !point.stream || point.stream->passed >= point.jobs; }

static void await_point(Point point) {
  hold(point);
  while (!is_reached(point)) await_change();
  release(point.stream);
}

static uint32_t status_of(const Stream *stream) {
  return stream->aborted ? fail(ANYCCL_BACKEND_ABORTED, "the stream was aborted") : OK;
}

static void discard(Job *job) {
  release(job->point.stream);
  free((void *)job->fold.sources);
  free((void *)job->fold.destinations);
}

/* Says whether the job is done. */
static bool attempt(const Job *job) {
  if (job->kind == WAIT_POINT) {
    if (is_reached(job->point)) return true;
    await_change();
    return false;
  }
  bool done = true;
  unlock();
  if (job->kind == COPY && job->bytes) memcpy(job->to, job->from, job->bytes);
  if (job->kind == FOLD) run_fold(&job->fold);
  if (job->kind == SIGNAL) __atomic_store_n((uint32_t *)job->to, job->value, __ATOMIC_RELEASE);
  if (job->kind == WAIT_COUNTER) {
    uint32_t counter = __atomic_load_n((const uint32_t *)job->from, __ATOMIC_ACQUIRE);
    done = (int32_t)(counter - job->value) >= 0;
    /* Anyone may store to a counter, even another process, so it must be polled. */
    if (!done) nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
  }
  lock();
  return done;
}

static void *serve(void *argument) {
  Stream *stream = argument;
  fesetenv(FE_DFL_ENV); /* The creator's mode may flush subnormals. */
  lock();
  while (stream->first || stream->handles) {
    Job *job = stream->first;
    if (!job) {
      await_change();
    } else if (stream->aborted || attempt(job)) {
      stream->first = job->next;
      stream->passed++;
      discard(job);
      free(job);
      announce();
    }
  }
  release(stream);
  unlock();
  return NULL;
}

/* Streams */

static uint32_t create_stream(void *device, size_t *handle) {
  Stream *stream = malloc(sizeof *stream);
  if (!stream) return no_memory();
  *stream = (Stream){.handles = 1, .holders = 1};
  pthread_t thread;
  if (pthread_create(&thread, NULL, serve, stream)) {
    free(stream);
    return fail(ANYCCL_BACKEND_FAILED, "cannot start a stream's thread");
  }
  pthread_detach(thread);
  *handle = (size_t)stream;
  return OK;
}

/* With no vendor's API, a native stream is one of this backend's own handles. */
static uint32_t borrow_stream(void *device, void *native, size_t *handle) {
  if (!native) return fail(ANYCCL_BACKEND_UNSUPPORTED, "the example has no default stream");
  lock();
  ((Stream *)native)->handles++;
  unlock();
  *handle = (size_t)native;
  return OK;
}

static uint32_t destroy_stream(void *device, size_t stream) {
  lock();
  ((Stream *)stream)->handles--;
  announce();
  unlock();
  return OK;
}

static uint32_t query_stream(void *device, size_t stream, uint32_t *idle) {
  lock();
  *idle = is_reached(end_of((Stream *)stream));
  uint32_t status = status_of((Stream *)stream);
  unlock();
  return status;
}

static uint32_t synchronize_stream(void *device, size_t stream) {
  lock();
  await_point(end_of((Stream *)stream));
  uint32_t status = status_of((Stream *)stream);
  unlock();
  return status;
}

static uint32_t abort_stream(void *device, size_t stream) {
  lock();
  ((Stream *)stream)->aborted = true;
  announce();
  unlock();
  return OK;
}

/* Work */

static uint32_t submit(size_t handle, Job job) {
  Stream *stream = (Stream *)handle;
  Job *queued = malloc(sizeof job);
  lock();
  if (queued) {
    *queued = job;
    *(stream->first ? &stream->last->next : &stream->first) = queued;
    stream->last = queued;
    stream->submitted++;
    announce();
  } else {
    discard(&job);
  }
  unlock();
  return queued ? OK : no_memory();
}

static uint32_t copy(void *device, void *to, const void *from, size_t bytes, size_t stream) {
  return submit(stream, (Job){.kind = COPY, .to = to, .from = from, .bytes = bytes});
}

static void *duplicate(const void *list, size_t length) {
  void *own = malloc(length * sizeof(void *));
  return own ? memcpy(own, list, length * sizeof(void *)) : NULL;
}

static uint32_t reduce(void *device, const anycclBackendFold_t *fold, size_t stream) {
  if (fold->data_type > ANYCCL_TYPE_U16 || fold->op > ANYCCL_OP_XOR ||
      fold->finish > ANYCCL_FINISH_AVERAGE) {
    return fail(ANYCCL_BACKEND_UNSUPPORTED, "the type, operator or finish is newer than the example");
  }
  Job job = {.kind = FOLD, .fold = *fold};
  job.fold.sources = duplicate(fold->sources, fold->source_count);
  job.fold.destinations = duplicate(fold->destinations, fold->destination_count);
  if (job.fold.sources && job.fold.destinations) return submit(stream, job);
  discard(&job);
  return no_memory();
}

static uint32_t can_average(void *device, uint32_t *can) {
  *can = 1;
  return OK;
}

static uint32_t signal_counter(void *device, uint32_t *counter, uint32_t value, size_t stream) {
  return submit(stream, (Job){.kind = SIGNAL, .to = counter, .value = value});
}

static uint32_t wait_counter(void *device, const uint32_t *counter, uint32_t value, size_t stream) {
  return submit(stream, (Job){.kind = WAIT_COUNTER, .from = counter, .value = value});
}

/* Events */

static uint32_t create_event(void *device, size_t *event) {
  *event = (size_t)calloc(1, sizeof(Point));
  return *event ? OK : no_memory();
}

static uint32_t destroy_event(void *device, size_t event) {
  lock();
  release(((Point *)event)->stream);
  unlock();
  free((Point *)event);
  return OK;
}

static uint32_t record_event(void *device, size_t event, size_t stream) {
  lock();
  release(((Point *)event)->stream);
  *(Point *)event = hold(end_of((Stream *)stream));
  unlock();
  return OK;
}

static uint32_t wait_event(void *device, size_t event, size_t stream) {
  lock();
  Point point = hold(*(Point *)event);
  unlock();
  return submit(stream, (Job){.kind = WAIT_POINT, .point = point});
}

static uint32_t query_event(void *device, size_t event, uint32_t *complete) {
  lock();
  *complete = is_reached(*(Point *)event);
  unlock();
  return OK;
}

static uint32_t synchronize_event(void *device, size_t event) {
  lock();
  await_point(*(Point *)event);
  unlock();
  return OK;
}

const anycclBackend_t *anycclBackendEntry(void) {
  static const anycclBackend_t table = {
      .size = sizeof table,
      .major = ANYCCL_BACKEND_MAJOR,
      .minor = ANYCCL_BACKEND_MINOR,
      .name = "example",
      .device_count = device_count,
      .device_info = device_info,
      .open_device = open_device,
      .close_device = close_device,
      .allocate = allocate,
      .deallocate = deallocate,
      .locate = locate,
      .create_stream = create_stream,
      .destroy_stream = destroy_stream,
      .query_stream = query_stream,
      .synchronize_stream = synchronize_stream,
      .abort_stream = abort_stream,
      .create_event = create_event,
      .destroy_event = destroy_event,
      .record_event = record_event,
      .wait_event = wait_event,
      .query_event = query_event,
      .synchronize_event = synchronize_event,
      .copy = copy,
      .reduce = reduce,
      .signal_counter = signal_counter,
      .wait_counter = wait_counter,
      .last_error = last_error,
      .borrow_stream = borrow_stream,
      .map_host = map_host,
      .unmap_host = unmap_host,
      .can_average = can_average,
  };
  return &table;
}
