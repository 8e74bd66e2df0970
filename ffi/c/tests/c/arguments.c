/* Fixed numbers, and arguments that are refused. */

#include "harness.h"

static void numbers_are_nccls(void) {
  int version = -1;
  OK(anycclGetVersion(&version));
  CHECK(version == ANYCCL_VERSION_CODE && ANYCCL_VERSION(2, 28, 3) == 22803);
  CHECK(sizeof(anycclUniqueId) == 128 && ANYCCL_SPLIT_NOCOLOR == -1);
  CHECK(sizeof(anycclResult_t) == sizeof(int) && sizeof(anycclRedOp_t) == sizeof(int));

  REFUSED(anycclSetLogLevel("loud"), "expected one of off");
  OK(anycclSetLogLevel(" Warn"));

  const int results[] = {anycclSuccess,       anycclUnhandledCudaError, anycclSystemError,
                         anycclInternalError, anycclInvalidArgument,    anycclInvalidUsage,
                         anycclRemoteError,   anycclInProgress,         anycclTimeout,
                         anycclMismatch,      anycclAborted,            anycclUnsupported};
  const int types[] = {anycclChar,       anycclUint8,    anycclInt,        anycclUint32,
                       anycclInt64,      anycclUint64,   anycclHalf,       anycclFloat,
                       anycclDouble,     anycclBfloat16, anycclFloat8e4m3, anycclFloat8e5m2,
                       anycclInt16,      anycclUint16};
  const int operators[] = {anycclSum, anycclProd, anycclMax, anycclMin, anycclAvg, anycclNumOps};
  for (int i = 0; i < (int)LENGTH(results); i++) CHECK(results[i] == i);
  for (int i = 0; i < (int)LENGTH(types); i++) CHECK(types[i] == i);
  for (int i = 0; i < (int)LENGTH(operators); i++) CHECK(operators[i] == i);
}

static void each_result_has_its_own_words(void) {
  for (int a = 0; a <= anycclNumResults; a++) {
    for (int b = 0; b < a; b++) CHECK(strcmp(anycclGetErrorString(a), anycclGetErrorString(b)));
  }
  CHECK(strcmp(anycclGetErrorString(anycclTimeout), "timed out") == 0);
  CHECK(strcmp(anycclGetErrorString(-1), "unknown result") == 0);
}

static void null_communicators_are_refused(void) {
  const char *words = "the communicator is null";
  const size_t one[] = {1};
  int32_t in = 1, out = 0;
  int number;
  anycclComm_t part;
  anycclRedOp_t op;
  anycclResult_t result;
  REFUSED(anycclBarrier(NULL, NULL), "anycclBarrier: the communicator is null");
  REFUSED(anycclAllReduce(&in, &out, 1, anycclInt32, anycclSum, NULL, NULL), words);
  REFUSED(anycclReduce(&in, &out, 1, anycclInt32, anycclSum, 0, NULL, NULL), words);
  REFUSED(anycclBroadcast(&in, &out, 1, anycclInt32, 0, NULL, NULL), words);
  REFUSED(anycclAllGather(&in, &out, 1, anycclInt32, NULL, NULL), words);
  REFUSED(anycclReduceScatter(&in, &out, 1, anycclInt32, anycclSum, NULL, NULL), words);
  REFUSED(anycclGather(&in, &out, 1, anycclInt32, 0, NULL, NULL), words);
  REFUSED(anycclScatter(&in, &out, 1, anycclInt32, 0, NULL, NULL), words);
  REFUSED(anycclAlltoAll(&in, &out, 1, anycclInt32, NULL, NULL), words);
  REFUSED(anycclSend(&in, 1, anycclInt32, 0, NULL, NULL), words);
  REFUSED(anycclRecv(&out, 1, anycclInt32, 0, NULL, NULL), words);
  REFUSED(anycclAllGatherv(&in, 1, &out, one, NULL, anycclInt32, NULL, NULL), words);
  REFUSED(anycclReduceScatterv(&in, one, NULL, &out, 1, anycclInt32, anycclSum, NULL, NULL), words);
  REFUSED(anycclGatherv(&in, 1, &out, one, NULL, anycclInt32, 0, NULL, NULL), words);
  REFUSED(anycclScatterv(&in, one, NULL, &out, 1, anycclInt32, 0, NULL, NULL), words);
  REFUSED(anycclAlltoAllv(&in, one, NULL, &out, one, NULL, anycclInt32, NULL, NULL), words);
  REFUSED(anycclCommCount(NULL, &number), words);
  REFUSED(anycclCommUserRank(NULL, &number), words);
  REFUSED(anycclCommGetAsyncError(NULL, &result), words);
  REFUSED(anycclCommSplit(NULL, 0, 0, &part, NULL), words);
  REFUSED(anycclRedOpCreatePreMulSum(&op, &in, anycclInt32, anycclScalarDevice, NULL), words);
  REFUSED(anycclRedOpDestroy(anycclNumOps, NULL), words);
  OK(anycclCommDestroy(NULL));
  OK(anycclCommAbort(NULL));
}

static void null_outputs_are_refused(anycclComm_t comm) {
  anycclUniqueId id = {{0}};
  REFUSED(anycclGetVersion(NULL), "version is null");
  REFUSED(anycclGetUniqueId(NULL), "uniqueId is null");
  REFUSED(anycclCommInitFromEnv(NULL), "comm is null");
  REFUSED(anycclCommInitRank(NULL, 1, id, 0), "comm is null");
  REFUSED(anycclCommInitAll(NULL, 2, NULL), "comms is null");
  REFUSED(anycclCommSplit(comm, 0, 0, NULL, NULL), "newcomm is null");
  REFUSED(anycclCommCount(comm, NULL), "count is null");
  REFUSED(anycclCommUserRank(comm, NULL), "rank is null");
  REFUSED(anycclCommGetAsyncError(comm, NULL), "asyncError is null");
  REFUSED(anycclRedOpCreatePreMulSum(NULL, &id, anycclInt8, anycclScalarDevice, comm),
          "op is null");
  REFUSED(anycclMemAlloc(NULL, 1, comm), "ptr is null");
  REFUSED(anycclStreamCreate(NULL, comm), "stream is null");
  REFUSED(anycclStreamWrapNative(NULL, NULL, comm), "stream is null");
  REFUSED(anycclEventCreate(NULL, comm), "event is null");
}

static void wrong_calls_are_refused(anycclComm_t comm) {
  const size_t counts[RANKS] = {1, 1, 1};
  int32_t in[8] = {0}, out[8];
  REFUSED(anycclAllReduce(in, out, 1, anycclNumTypes, anycclSum, comm, NULL), "data type 14");
  REFUSED(anycclAllReduce(in, out, 1, -1, anycclSum, comm, NULL), "data type -1");
  REFUSED(anycclAllReduce(in, out, 1, anycclInt32, anycclNumOps, comm, NULL), "operator 5");
  REFUSED(anycclAllReduce(in, out, 1, anycclInt32, INT_MIN, comm, NULL), "operator -2147483648");
  REFUSED(anycclAllReduce(in, out, 1, anycclInt32, anycclMaxRedOp, comm, NULL), "operator 2147");
  REFUSED(anycclAllReduce(in, out, 1, anycclFloat32, anycclBitXor, comm, NULL), "integer type");
  REFUSED(anycclAllReduce(NULL, out, 1, anycclInt32, anycclSum, comm, NULL), "buffer is null");
  REFUSED(anycclAllReduce(in, in + 1, 2, anycclInt32, anycclSum, comm, NULL), "overlap");
  REFUSED(anycclAllGather(in, out, SIZE_MAX / 2, anycclInt32, comm, NULL), "overflows");
  REFUSED(anycclBroadcast(in, out, 1, anycclInt32, -1, comm, NULL), "root -1 is negative");
  REFUSED(anycclBroadcast(in, out, 1, anycclInt32, RANKS, comm, NULL), "root 3 is out of range");
  REFUSED(anycclSend(in, 1, anycclInt32, -2, comm, NULL), "peer -2 is negative");
  REFUSED(anycclRecv(out, 1, anycclInt32, RANKS, comm, NULL), "peer 3 is out of range");
  REFUSED(anycclAllGatherv(in, 1, out, NULL, NULL, anycclInt32, comm, NULL), "recvcounts is null");
  REFUSED(anycclAllGatherv(in, 2, out, counts, NULL, anycclInt32, comm, NULL), "sends itself 2");
  CHECK(strstr(anycclGetLastError(comm), "sends itself 2"));
}

void test_arguments(void) {
  anycclComm_t comms[RANKS];
  numbers_are_nccls();
  each_result_has_its_own_words();
  null_communicators_are_refused();
  OK(anycclCommInitAll(comms, RANKS, NULL));
  null_outputs_are_refused(comms[0]);
  wrong_calls_are_refused(comms[0]);
  use_and_destroy(comms, RANKS);
  REFUSED(anycclBarrier(comms[0], NULL), "the communicator has been destroyed");
  REFUSED(anycclCommDestroy(comms[0]), "the communicator has been destroyed");
}
