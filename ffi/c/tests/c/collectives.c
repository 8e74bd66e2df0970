/* Every collective, blocking and on a stream. Element i of rank r's input is 10 * r + i. */

#include "harness.h"

#define ELEMENTS 9

/* Poisons `out`, makes the call and waits for it. */
#define RUN(call) \
  (memset(out, 0xff, sizeof out), OK(call), stream ? OK(anycclStreamSynchronize(stream)) : (void)0)

static void even(anycclComm_t comm, int r, const int32_t *in, anycclStream_t stream) {
  int32_t out[ELEMENTS];
  RUN(anycclAllReduce(in, out, 2, anycclInt32, anycclSum, comm, stream));
  HOLDS(out, 30, 33, -1);
  RUN(anycclReduce(in, r == 1 ? out : NULL, 2, anycclInt32, anycclMax, 1, comm, stream));
  if (r == 1) HOLDS(out, 20, 21, -1);
  RUN(anycclBroadcast(r == 2 ? in : NULL, out, 2, anycclInt32, 2, comm, stream));
  HOLDS(out, 20, 21, -1);
  RUN(anycclAllGather(in, out, 2, anycclInt32, comm, stream));
  HOLDS(out, 0, 1, 10, 11, 20, 21, -1);
  RUN(anycclReduceScatter(in, out, 2, anycclInt32, anycclAvg, comm, stream));
  HOLDS(out, 10 + 2 * r, 11 + 2 * r, -1);
  RUN(anycclGather(in, r == 2 ? out : NULL, 2, anycclInt32, 2, comm, stream));
  if (r == 2) HOLDS(out, 0, 1, 10, 11, 20, 21, -1);
  RUN(anycclScatter(r == 1 ? in : NULL, out, 2, anycclInt32, 1, comm, stream));
  HOLDS(out, 10 + 2 * r, 11 + 2 * r, -1);
  RUN(anycclAlltoAll(in, out, 1, anycclInt32, comm, stream));
  HOLDS(out, r, 10 + r, 20 + r, -1);
  RUN(anycclAllReduce(NULL, NULL, 0, anycclInt32, anycclSum, comm, stream));
  RUN(anycclBarrier(comm, stream));

  if (r == 2) RUN(anycclSend(in, 2, anycclInt32, 0, comm, stream));
  if (r == 0) RUN(anycclRecv(out, 2, anycclInt32, 2, comm, stream));
  if (r == 0) HOLDS(out, 20, 21, -1);
}

static void uneven(anycclComm_t comm, int r, const int32_t *in, anycclStream_t stream) {
  const size_t counts[RANKS] = {2, 0, 1}, displs[RANKS] = {3, 0, 1};
  const size_t mine = counts[r];
  int32_t out[ELEMENTS];
  RUN(anycclAllGatherv(in, mine, out, counts, displs, anycclInt32, comm, stream));
  HOLDS(out, -1, 20, -1, 0, 1, -1);
  RUN(anycclAllGatherv(in, mine, out, counts, NULL, anycclInt32, comm, stream));
  HOLDS(out, 0, 1, 20, -1);

  RUN(anycclReduceScatterv(in, counts, displs, out, mine, anycclInt32, anycclSum, comm, stream));
  if (r == 0) HOLDS(out, 39, 42, -1);
  if (r == 1) HOLDS(out, -1);
  if (r == 2) HOLDS(out, 33, -1);

  if (r == 1) {
    RUN(anycclGatherv(in, mine, out, counts, displs, anycclInt32, 1, comm, stream));
    HOLDS(out, -1, 20, -1, 0, 1, -1);
    RUN(anycclScatterv(in, counts, displs, out, mine, anycclInt32, 1, comm, stream));
    HOLDS(out, -1);
  } else {
    RUN(anycclGatherv(in, mine, NULL, NULL, NULL, anycclInt32, 1, comm, stream));
    RUN(anycclScatterv(NULL, NULL, NULL, out, mine, anycclInt32, 1, comm, stream));
    r == 0 ? HOLDS(out, 13, 14, -1) : HOLDS(out, 11, -1);
  }

  const size_t received[RANKS] = {mine, mine, mine}, reversed[RANKS] = {4, 2, 0};
  RUN(anycclAlltoAllv(in, counts, displs, out, received, reversed, anycclInt32, comm, stream));
  if (r == 0) HOLDS(out, 23, 24, 13, 14, 3, 4, -1);
  if (r == 1) HOLDS(out, -1, -1, -1, -1, -1, -1);
  if (r == 2) HOLDS(out, 21, -1, 11, -1, 1, -1);
}

static void in_place(anycclComm_t comm, int r) {
  int32_t data[RANKS] = {0};
  data[r] = r + 1;
  OK(anycclAllGather(&data[r], data, 1, anycclInt32, comm, NULL));
  HOLDS(data, 1, 2, 3);
  OK(anycclAllReduce(data, data, RANKS, anycclInt32, anycclProd, comm, NULL));
  HOLDS(data, 1, 8, 27);
}

static void one_rank(anycclComm_t comm, int rank) {
  int32_t in[ELEMENTS];
  anycclStream_t streams[2] = {NULL};
  for (int i = 0; i < ELEMENTS; i++) in[i] = 10 * rank + i;
  OK(anycclStreamCreate(&streams[1], comm));
  for (int s = 0; s < 2; s++) {
    even(comm, rank, in, streams[s]);
    uneven(comm, rank, in, streams[s]);
  }
  in_place(comm, rank);
  OK(anycclStreamDestroy(streams[1]));
}

void test_collectives(void) { on_each_rank(one_rank); }
