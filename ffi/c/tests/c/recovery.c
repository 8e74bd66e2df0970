/* Finding the guilty, and going on without them. */

#include "harness.h"

static void check_parents(anycclComm_t comm, int first, int second) {
  int ranks[3] = {-1, -1, -1};
  OK(anycclCommParentRanks(comm, ranks));
  CHECK(ranks[0] == first && ranks[1] == second && ranks[2] == -1);
}

static void the_report_fits_any_room(anycclComm_t comm) {
  char whole[4096], cut[8] = "xxxxxxx";
  size_t length = 0;
  OK(anycclCommReport(comm, NULL, 0, &length));
  OK(anycclCommReport(comm, whole, sizeof whole, NULL));
  CHECK(strlen(whole) == length && strstr(whole, "barrier"));
  OK(anycclCommReport(comm, cut, 5, &length));
  CHECK(strlen(whole) == length && !memcmp(cut, whole, 4) && !memcmp(cut + 4, "\0xx", 3));
  REFUSED(anycclCommReport(comm, NULL, 1, NULL), "text is null");
}

static void one_thread_shrinks_a_failed_communicator(void) {
  anycclComm_t comms[RANKS], rest[2] = {NULL, NULL};
  OK(anycclCommInitAll(comms, RANKS, NULL));
  int guilty[RANKS] = {-1}, count = -1;
  OK(anycclCommGuiltyRanks(comms[1], guilty, &count));
  CHECK(count == 0);
  OK(anycclCommDestroy(comms[0]));
  FAILS(anycclBarrier(comms[1], NULL), anycclRemoteError, "rank 0");
  OK(anycclCommGuiltyRanks(comms[1], guilty, &count));
  CHECK(count == 1 && guilty[0] == 0);
  the_report_fits_any_room(comms[1]);
  OK(anycclGroupStart());
  for (int r = 0; r < 2; r++) OK(anycclCommShrink(comms[r + 1], NULL, 0, &rest[r], NULL, 0));
  CHECK(!rest[0] && !rest[1]);
  OK(anycclGroupEnd());
  destroy_all(comms + 1, 2);
  check_parents(rest[1], 1, 2);
  use_and_destroy(rest, 2);
}

static void a_group_gives_the_shrinks_that_succeed(void) {
  anycclComm_t comms[RANKS], rest[RANKS];
  const int excluded = 2;
  OK(anycclCommInitAll(comms, RANKS, NULL));
  OK(anycclGroupStart());
  for (int r = 0; r < RANKS; r++) OK(anycclCommShrink(comms[r], &excluded, r == 0, &rest[r], NULL, 0));
  FAILS(anycclGroupEnd(), anycclRemoteError, "rank 2 was excluded");
  CHECK(!rest[2]);
  destroy_all(comms, RANKS);
  use_and_destroy(rest, 2);
}

static void a_sound_parent_stays_sound(anycclComm_t comm, int rank) {
  int excluded = 1;
  anycclComm_t rest = comm;
  if (rank == excluded) {
    REFUSED(anycclCommShrink(comm, &excluded, 1, &rest, NULL, 0), "rank 1 is excluded");
    CHECK(!rest);
  } else {
    OK(anycclCommShrink(comm, &excluded, 1, &rest, NULL, ANYCCL_SHRINK_DEFAULT));
    check_parents(rest, 0, 2);
    OK(anycclBarrier(rest, NULL));
  }
  OK(anycclBarrier(comm, NULL));
  OK(anycclCommDestroy(rest));
}

static void the_abort_flag_releases_a_stream(void) {
  anycclComm_t comms[2], rest;
  anycclStream_t stream;
  int excluded = 1;
  OK(anycclCommInitAll(comms, 2, NULL));
  OK(anycclStreamCreate(&stream, comms[0]));
  OK(anycclBarrier(comms[0], stream));
  OK(anycclCommShrink(comms[0], &excluded, 1, &rest, NULL, ANYCCL_SHRINK_ABORT));
  FAILS(anycclStreamSynchronize(stream), anycclAborted, "aborted");
  OK(anycclStreamDestroy(stream));
  destroy_all(comms, 2);
  use_and_destroy(&rest, 1);
}

static void refusals(void) {
  anycclComm_t comm, rest;
  int strangers[] = {-1, 1};
  OK(anycclCommInitAll(&comm, 1, NULL));
  REFUSED(anycclCommShrink(NULL, NULL, 0, &rest, NULL, 0), "communicator is null");
  REFUSED(anycclCommShrink(comm, NULL, 0, NULL, NULL, 0), "newcomm is null");
  REFUSED(anycclCommShrink(comm, NULL, 1, &rest, NULL, 0), "excludeRanksList is null");
  REFUSED(anycclCommShrink(comm, strangers, -1, &rest, NULL, 0), "excludeRanksCount -1");
  REFUSED(anycclCommShrink(comm, strangers, 1, &rest, NULL, 0), "cannot exclude rank -1");
  REFUSED(anycclCommShrink(comm, strangers + 1, 1, &rest, NULL, ANYCCL_SHRINK_ABORT), "rank 1");
  REFUSED(anycclCommShrink(comm, NULL, 0, &rest, NULL, 4), "shrinkFlags is 4");
  REFUSED(anycclCommParentRanks(comm, NULL), "ranks is null");
  REFUSED(anycclCommGuiltyRanks(comm, strangers, NULL), "count is null");
  use_and_destroy(&comm, 1);
}

void test_recovery(void) {
  one_thread_shrinks_a_failed_communicator();
  a_group_gives_the_shrinks_that_succeed();
  on_each_rank(a_sound_parent_stays_sound);
  the_abort_flag_releases_a_stream();
  refusals();
}
