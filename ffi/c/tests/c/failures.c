/* Failed communicators. */

#include <pthread.h>

#include "harness.h"

struct blocked {
  anycclComm_t comm;
  anycclResult_t result;
};

/* Blocks for good, since the peer answers only the send. */
static void *block(void *argument) {
  struct blocked *call = argument;
  int32_t in = 1, out;
  OK(anycclGroupStart());
  OK(anycclSend(&in, 1, anycclInt32, 1, call->comm, NULL));
  OK(anycclRecv(&out, 1, anycclInt32, 1, call->comm, NULL));
  call->result = anycclGroupEnd();
  return NULL;
}

/* The abort may come before, during or between these calls. */
static void *keep_calling(void *argument) {
  struct blocked *call = argument;
  do call->result = anycclBarrier(call->comm, NULL);
  while (call->result == anycclSuccess);
  return NULL;
}

static void abort_from_another_thread(int during_a_group) {
  anycclComm_t comms[2];
  pthread_t thread;
  int32_t value;
  OK(anycclCommInitAll(comms, 2, NULL));
  struct blocked call = {comms[0], anycclSuccess};
  CHECK(pthread_create(&thread, NULL, during_a_group ? block : keep_calling, &call) == 0);
  OK(during_a_group ? anycclRecv(&value, 1, anycclInt32, 0, comms[1], NULL)
                    : anycclBarrier(comms[1], NULL));
  OK(anycclCommAbort(comms[0]));
  CHECK(pthread_join(thread, NULL) == 0);
  CHECK(call.result == anycclAborted);
  FAILS(anycclBarrier(comms[0], NULL), anycclAborted, "aborted");
  FAILS(anycclRecv(&value, 1, anycclInt32, 0, comms[1], NULL), anycclRemoteError, "rank 0");
  OK(anycclCommAbort(comms[1]));
}

static void abort_releases_a_stream(void) {
  anycclComm_t comms[2];
  anycclStream_t stream;
  OK(anycclCommInitAll(comms, 2, NULL));
  OK(anycclStreamCreate(&stream, comms[0]));
  OK(anycclBarrier(comms[0], stream));
  OK(anycclCommAbort(comms[0]));
  FAILS(anycclStreamSynchronize(stream), anycclAborted, "aborted");
  OK(anycclStreamSynchronize(stream));
  OK(anycclStreamDestroy(stream));
  OK(anycclCommDestroy(comms[1]));
}

static void draining_reports_a_failed_call_that_nothing_else_has(void) {
  anycclComm_t comms[3];
  anycclStream_t stream;
  OK(anycclCommInitAll(comms, 3, NULL));
  OK(anycclStreamCreate(&stream, comms[0]));
  OK(anycclBarrier(comms[0], stream));
  OK(anycclCommAbort(comms[2]));
  OK(anycclCommDrain(comms[1]));
  OK(anycclCommAbort(comms[1]));
  FAILS(anycclCommDrain(comms[0]), anycclRemoteError, "call 1 (barrier)");
  OK(anycclCommDrain(comms[0]));
  FAILS(anycclCommSynchronize(comms[0]), anycclRemoteError, "call 1 (barrier)");
  OK(anycclStreamDestroy(stream));
  OK(anycclCommDestroy(comms[0]));
}

static void a_disagreement_lasts(void) {
  anycclComm_t comms[2];
  anycclResult_t status = anycclInternalError;
  int32_t values[2][2] = {{0}};
  OK(anycclCommInitAll(comms, 2, NULL));
  OK(anycclCommGetAsyncError(comms[0], &status));
  CHECK(status == anycclSuccess);
  OK(anycclGroupStart());
  for (size_t r = 0; r < 2; r++) {
    OK(anycclAllReduce(values[r], values[r], r + 1, anycclInt32, anycclSum, comms[r], NULL));
  }
  FAILS(anycclGroupEnd(), anycclMismatch, "count");

  for (int r = 0; r < 2; r++) {
    REFUSED(anycclGetVersion(NULL), "version is null");
    CHECK(strstr(anycclGetLastError(comms[r]), "count"));
    OK(anycclCommGetAsyncError(comms[r], &status));
    CHECK(status == anycclMismatch);
    FAILS(anycclBarrier(comms[r], NULL), anycclMismatch, "count");
  }
  destroy_all(comms, 2);
}

static void an_absent_peer_times_out(void) {
  anycclConfig_t config = ANYCCL_CONFIG_INITIALIZER;
  anycclComm_t comms[2];
  config.timeoutSeconds = 1;
  OK(anycclCommInitAllConfig(comms, 2, NULL, &config));
  FAILS(anycclBarrier(comms[0], NULL), anycclTimeout, "rank 1");
  destroy_all(comms, 2);
}

void test_failures(void) {
  abort_from_another_thread(0);
  abort_from_another_thread(1);
  abort_releases_a_stream();
  draining_reports_a_failed_call_that_nothing_else_has();
  a_disagreement_lasts();
  an_absent_peer_times_out();
}
