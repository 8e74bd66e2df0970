/* Groups, with one thread driving every rank. */

#include <pthread.h>
#include <stdlib.h>

#include "harness.h"

static void list_sums(anycclComm_t *comms, int32_t *values, anycclStream_t stream) {
  for (int r = 0; r < RANKS; r++) {
    OK(anycclAllReduce(&values[r], &values[r], 1, anycclInt32, anycclSum, comms[r], stream));
  }
}

static void only_the_outermost_end_makes_the_calls(anycclComm_t *comms) {
  const int32_t in[RANKS] = {5, 6, 7};
  int32_t out[RANKS] = {0};
  OK(anycclGroupStart());
  OK(anycclGroupStart());
  for (int r = 0; r < RANKS; r++) {
    OK(anycclRecv(&out[r], 1, anycclInt32, (r + RANKS - 1) % RANKS, comms[r], NULL));
    OK(anycclSend(&in[r], 1, anycclInt32, (r + 1) % RANKS, comms[r], NULL));
  }
  OK(anycclGroupEnd());
  HOLDS(out, 0, 0, 0);
  OK(anycclGroupEnd());
  HOLDS(out, 7, 5, 6);
  FAILS(anycclGroupEnd(), anycclInvalidUsage, "no open group");
  FAILS(anycclGroupCancel(), anycclInvalidUsage, "no open group");
}

static void *sum_alone(void *unused) {
  anycclComm_t comm;
  int32_t in = 9, out = 0;
  FAILS(anycclGroupEnd(), anycclInvalidUsage, "no open group");
  OK(anycclCommInitFromEnv(&comm));
  OK(anycclAllReduce(&in, &out, 1, anycclInt32, anycclSum, comm, NULL));
  CHECK(out == 9);
  /* A thread may end with its group open. */
  OK(anycclGroupStart());
  OK(anycclBarrier(comm, NULL));
  OK(anycclCommDestroy(comm));
  return unused;
}

static void a_group_belongs_to_its_thread(void) {
  pthread_t thread;
  OK(anycclGroupStart());
  CHECK(pthread_create(&thread, NULL, sum_alone, NULL) == 0);
  CHECK(pthread_join(thread, NULL) == 0);
  OK(anycclGroupEnd());
}

static void counts_are_copied(anycclComm_t *comms) {
  const int32_t in[RANKS] = {5, 6, 7};
  int32_t out[RANKS][RANKS] = {{0}};
  size_t *table = malloc(2 * RANKS * sizeof *table);
  CHECK(table);
  memcpy(table, (size_t[]){1, 1, 1, 2, 1, 0}, 2 * RANKS * sizeof *table);
  OK(anycclGroupStart());
  for (int r = 0; r < RANKS; r++) {
    OK(anycclAllGatherv(&in[r], 1, out[r], table, table + RANKS, anycclInt32, comms[r], NULL));
  }
  free(table);
  OK(anycclGroupEnd());
  for (int r = 0; r < RANKS; r++) HOLDS(out[r], 7, 6, 5);
}

static void a_refusal_or_a_cancel_sends_nothing(anycclComm_t *comms) {
  int32_t values[RANKS] = {1, 2, 3};
  OK(anycclGroupStart());
  list_sums(comms, values, NULL);
  OK(anycclGroupStart());
  REFUSED(anycclSend(values, 1, anycclInt32, 7, comms[0], NULL), "peer 7");
  REFUSED(anycclBarrier(NULL, NULL), "communicator is null");
  OK(anycclGroupEnd());
  REFUSED(anycclGroupEnd(), "peer 7");

  OK(anycclGroupStart());
  list_sums(comms, values, NULL);
  OK(anycclGroupCancel());

  OK(anycclGroupStart());
  OK(anycclGroupStart());
  OK(anycclGroupCancel());
  list_sums(comms, values, NULL);
  FAILS(anycclGroupEnd(), anycclInvalidUsage, "cancelled");
  HOLDS(values, 1, 2, 3);
}

static void splits(anycclComm_t *comms) {
  anycclConfig_t config = ANYCCL_CONFIG_INITIALIZER;
  anycclComm_t reversed[RANKS], ends[RANKS];
  OK(anycclGroupStart());
  for (int r = 0; r < RANKS; r++) {
    OK(anycclCommSplit(comms[r], 0, -r, &reversed[RANKS - 1 - r], &config));
    OK(anycclCommSplit(comms[r], r == 1 ? ANYCCL_SPLIT_NOCOLOR : INT_MAX, 0, &ends[r], NULL));
  }
  OK(anycclGroupEnd());
  use_and_destroy(reversed, RANKS);
  CHECK(ends[1] == NULL);
  use_and_destroy((anycclComm_t[]){ends[0], ends[2]}, 2);

  REFUSED(anycclCommSplit(comms[0], -2, 0, ends, NULL), "color -2");
  CHECK(ends[0] == NULL);
  /* An empty string is unset, so the call gets as far as its colour. */
  config.backend = config.secret = "";
  config.transport = " ";
  REFUSED(anycclCommSplit(comms[0], -2, 0, ends, &config), "color -2");
}

/* The child's ranks must agree on this setting, so they fail only if it has reached the child. */
static void split_with_settings(anycclComm_t comm, int rank) {
  anycclComm_t child;
  anycclConfig_t config = ANYCCL_CONFIG_INITIALIZER;
  config.deterministic = rank == 1;
  FAILS(anycclCommSplit(comm, 0, 0, &child, &config), anycclMismatch, "DETERMINISTIC is 1 on rank 1");
  config.deterministic = 1;
  OK(anycclCommSplit(comm, 0, 0, &child, &config));
  OK(anycclBarrier(child, NULL));
  OK(anycclCommDestroy(child));
}

static void split_alone(anycclComm_t comm, int rank) {
  anycclComm_t half;
  int32_t sum = rank + 1;
  OK(anycclCommSplit(comm, rank % 2, 0, &half, NULL));
  OK(anycclAllReduce(&sum, &sum, 1, anycclInt32, anycclSum, half, NULL));
  CHECK(sum == (rank == 1 ? 2 : 4));
  OK(anycclCommDestroy(half));
}

static void listed_handles_may_be_destroyed(void) {
  int32_t values[RANKS] = {1, 2, 3};
  anycclComm_t comms[RANKS];
  anycclStream_t stream, alias;
  void *native;
  OK(anycclCommInitAll(comms, RANKS, NULL));
  OK(anycclStreamCreate(&stream, comms[0]));
  OK(anycclStreamGetNative(stream, &native));
  OK(anycclStreamWrapNative(&alias, native, comms[0]));
  OK(anycclGroupStart());
  list_sums(comms, values, alias);
  destroy_all(comms, RANKS);
  OK(anycclStreamDestroy(alias));
  OK(anycclGroupEnd());
  OK(anycclStreamSynchronize(stream));
  HOLDS(values, 6, 6, 6);
  OK(anycclStreamDestroy(stream));
}

static void a_simulated_group_is_not_run(anycclComm_t *comms) {
  int32_t values[RANKS] = {1, 2, 3};
  double seconds = 0;
  OK(anycclGroupStart());
  list_sums(comms, values, NULL);
  OK(anycclGroupEstimateEnd(&seconds));
  CHECK(seconds > 0 && seconds < 1);
  HOLDS(values, 1, 2, 3);
  FAILS(anycclGroupEstimateEnd(&seconds), anycclInvalidUsage, "no open group");
}

static void a_communicator_waits_for_its_calls_on_a_stream(anycclComm_t *comms) {
  anycclConfig_t config = ANYCCL_CONFIG_INITIALIZER;
  anycclStream_t stream;
  void *values;
  config.backend = "nonesuch";
  CHECK(anycclMemAllocConfig(&values, 1, &config) != anycclSuccess && values == NULL);
  config.backend = "host";
  OK(anycclMemAllocConfig(&values, RANKS * sizeof(int32_t), &config));
  memcpy(values, (int32_t[]){1, 2, 3}, RANKS * sizeof(int32_t));
  OK(anycclStreamCreate(&stream, comms[0]));
  OK(anycclGroupStart());
  list_sums(comms, values, stream);
  OK(anycclGroupEnd());
  for (int r = 0; r < RANKS; r++) OK(anycclCommSynchronize(comms[r]));
  HOLDS(values, 6, 6, 6);
  OK(anycclStreamSynchronize(stream));
  OK(anycclStreamDestroy(stream));
  OK(anycclMemFree(values, NULL));
}

void test_groups(void) {
  anycclComm_t comms[RANKS];
  OK(anycclCommInitAll(comms, RANKS, NULL));
  only_the_outermost_end_makes_the_calls(comms);
  a_group_belongs_to_its_thread();
  counts_are_copied(comms);
  a_refusal_or_a_cancel_sends_nothing(comms);
  a_simulated_group_is_not_run(comms);
  a_communicator_waits_for_its_calls_on_a_stream(comms);
  splits(comms);
  use_and_destroy(comms, RANKS);
  on_each_rank(split_alone);
  on_each_rank(split_with_settings);
  listed_handles_may_be_destroyed();
}
