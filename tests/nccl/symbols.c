/* Calls every symbol of the drop-in as the vendor's header declares it, with one thread for two ranks.
 * RCCL's header is that of an earlier NCCL, with calls of its own. */

#include <anyccl.h>
#include <stdbool.h>
#include <string.h>

#include "expect.h"
#include "gpu.h"

#ifdef __HIP_PLATFORM_AMD__
#define IS_RCCL 1
#else
#define IS_RCCL 0
#endif

/* The drop-in passes these on as they are. */
#define SAME(name) _Static_assert((int)nccl##name == (int)anyccl##name, #name)
#define ALL_SAME(a, b, c, d) SAME(a); SAME(b); SAME(c); SAME(d)
ALL_SAME(Int8, Uint8, Int32, Uint32);
ALL_SAME(Int64, Uint64, Float16, Float32);
ALL_SAME(Float64, Bfloat16, Float8e4m3, Float8e5m2);
ALL_SAME(Sum, Prod, Max, Min);
ALL_SAME(Avg, NumOps, ScalarDevice, ScalarHostImmediate);
ALL_SAME(Success, UnhandledCudaError, SystemError, InternalError);
ALL_SAME(InvalidArgument, InvalidUsage, RemoteError, InProgress);
_Static_assert(sizeof(ncclUniqueId) == sizeof(anycclUniqueId), "the id");
_Static_assert(NCCL_SPLIT_NOCOLOR == ANYCCL_SPLIT_NOCOLOR && NCCL_SHRINK_ABORT == ANYCCL_SHRINK_ABORT, "flags");

#if !IS_RCCL
/* NVIDIA declares these in a header for C++. */
typedef struct {
  size_t size;
  unsigned int magic, version;
  int rank, nRanks, cudaDev, nvmlDev;
  bool deviceApiSupport, multimemSupport;
} Properties;
ncclResult_t ncclCommQueryProperties(ncclComm_t, Properties *);
typedef struct {
  int nRanks, rank, stride;
} Team;
Team ncclTeamWorld(ncclComm_t), ncclTeamLsa(ncclComm_t);
ncclResult_t ncclDevCommCreate(ncclComm_t, const void *, void *);
ncclResult_t ncclDevCommDestroy(ncclComm_t, const void *);
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t, size_t, void **);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t, size_t, int, void **);
ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t, size_t, void *, size_t *);
ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t, size_t, int, void *, size_t *);
#endif

enum { RANKS = 2, WORDS = 4 };

static CUcontext contexts[RANKS];
static CUstream streams[RANKS];
static ncclComm_t comms[RANKS];
/* Rank r's input is 10r + 1, 10r + 2 and so on. */
static int *inputs[RANKS], *outputs[RANKS];

#define EACH_RANK for (int r = 0; r < RANKS && !cuCtxSetCurrent(contexts[r]); r++)
#define TOGETHER(call)  \
  OK(ncclGroupStart()); \
  EACH_RANK OK(call);   \
  OK(ncclGroupEnd())
#define BUFFERS inputs[r], outputs[r]
#define WHERE comms[r], streams[r]
#define REFUSED(call, result, words) EXPECT((call) == (result) && strstr(ncclGetLastError(NULL), words))

/* Compares both ranks' outputs, and zeroes them. */
static bool outputs_are(const int expected[RANKS * WORDS]) {
  int got[RANKS][WORDS];
  EACH_RANK {
    OK(cuStreamSynchronize(streams[r]) || cuMemcpyDtoH(got[r], (CUdeviceptr)outputs[r], sizeof got[r]));
    OK(cuMemsetD32Async((CUdeviceptr)outputs[r], 0, WORDS, streams[r]));
  }
  return memcmp(got, expected, sizeof got) == 0;
}
#define EXPECT_OUTPUTS(...) EXPECT(outputs_are((const int[RANKS * WORDS]){__VA_ARGS__}))

#if IS_RCCL
#define BOTH_FORMS(name, arguments, ...)   \
  TOGETHER(name(UNWRAP arguments, WHERE)); \
  EXPECT_OUTPUTS(__VA_ARGS__)
#define ncclAlltoAll(...) ncclAllToAll(__VA_ARGS__)
#else
/* Each is made plainly, and in a later NCCL's form with no config. */
#define BOTH_FORMS(name, arguments, ...)             \
  TOGETHER(name(UNWRAP arguments, WHERE));           \
  EXPECT_OUTPUTS(__VA_ARGS__);                       \
  TOGETHER(name##Config(UNWRAP arguments, WHERE, NULL)); \
  EXPECT_OUTPUTS(__VA_ARGS__)
#endif
#define UNWRAP(...) __VA_ARGS__

static void collectives(void) {
  BOTH_FORMS(ncclAllReduce, (BUFFERS, 3, ncclInt, ncclSum), 12, 14, 16, 0, 12, 14, 16, 0);
  BOTH_FORMS(ncclReduce, (BUFFERS, 2, ncclInt, ncclProd, 1), 0, 0, 0, 0, 11, 24, 0, 0);
  BOTH_FORMS(ncclReduceScatter, (BUFFERS, 2, ncclInt, ncclAvg), 6, 7, 0, 0, 8, 9, 0, 0);
  BOTH_FORMS(ncclBroadcast, (BUFFERS, 2, ncclInt, 1), 11, 12, 0, 0, 11, 12, 0, 0);
  BOTH_FORMS(ncclAllGather, (BUFFERS, 2, ncclInt), 1, 2, 11, 12, 1, 2, 11, 12);
  BOTH_FORMS(ncclAlltoAll, (BUFFERS, 2, ncclInt), 1, 2, 11, 12, 3, 4, 13, 14);
  BOTH_FORMS(ncclGather, (inputs[r], r ? NULL : outputs[r], 2, ncclInt, 0), 1, 2, 11, 12);
  BOTH_FORMS(ncclScatter, (r ? inputs[r] : NULL, outputs[r], 2, ncclInt, 1), 11, 12, 0, 0, 13, 14);
  TOGETHER(ncclBcast(r ? outputs[r] : inputs[r], 1, ncclInt, 0, WHERE));
  EXPECT_OUTPUTS(0, 0, 0, 0, 1);
  TOGETHER(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, WHERE));
  TOGETHER(ncclSend(inputs[r], 1, ncclInt, 1 - r, WHERE) || ncclRecv(outputs[r], 1, ncclInt, 1 - r, WHERE) ||
           ncclSend(inputs[r], 2, ncclInt, r, WHERE) || ncclRecv(outputs[r] + 1, 2, ncclInt, r, WHERE));
  EXPECT_OUTPUTS(11, 1, 2, 0, 1, 11, 12, 0);
}

static void operators(void) {
  ncclRedOp_t ops[RANKS];
  int three = 3;
  OK(ncclRedOpCreatePreMulSum(&ops[0], &three, ncclInt, ncclScalarHostImmediate, comms[0]));
  OK(ncclRedOpCreatePreMulSum(&ops[1], inputs[1], ncclInt, ncclScalarDevice, comms[1]));
  TOGETHER(ncclAllReduce(BUFFERS, 1, ncclInt, ops[r], WHERE) || ncclRedOpDestroy(ops[r], comms[r]));
  EXPECT_OUTPUTS(124, 0, 0, 0, 124);
}

static void graphs(void) {
  CUgraph graph;
  CUgraphExec executables[RANKS];
  EACH_RANK OK(cuStreamBeginCapture(streams[r], CU_STREAM_CAPTURE_MODE_GLOBAL));
  TOGETHER(ncclAllReduce(BUFFERS, 1, ncclInt, ncclMax, WHERE));
  EACH_RANK OK(cuStreamEndCapture(streams[r], &graph) ||
               cuGraphInstantiateWithFlags(&executables[r], graph, 0) || cuGraphDestroy(graph));
  EXPECT_OUTPUTS(0);
  for (int replay = 0; replay < 3; replay++) {
    EACH_RANK OK(cuGraphLaunch(executables[r], streams[r]));
    EXPECT_OUTPUTS(11, 0, 0, 0, 11);
  }
  EACH_RANK OK(cuGraphExecDestroy(executables[r]));
}

static float simulate(size_t count) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart() || ncclAllReduce(inputs[0], outputs[0], count, ncclInt, ncclSum, comms[0], streams[0]));
  OK(ncclGroupSimulateEnd(&info));
  return info.estimatedTime;
}

static void refusals(void) {
  const int r = 0;
  void *any = NULL;
  EXPECT(simulate(1) > 0 && simulate(WORDS) >= simulate(1));
  OK(ncclGroupStart() || ncclAllReduce(BUFFERS, 1, ncclInt, ncclSum, WHERE));
  REFUSED(ncclAllReduce(BUFFERS, 1, ncclNumTypes, ncclSum, WHERE), ncclInvalidArgument, "data type");
  REFUSED(ncclGroupEnd(), ncclInvalidArgument, "data type");
  EXPECT_OUTPUTS(0);
  REFUSED(ncclBroadcast(BUFFERS, 1, ncclInt, 2, WHERE), ncclInvalidArgument, "root");
  REFUSED(ncclSend(inputs[r], 1, ncclInt, 0, NULL, NULL), ncclInvalidArgument, "NULL");
#if IS_RCCL
  REFUSED(mscclLoadAlgo("plan.xml", any, 0), ncclInvalidUsage, "ANYCCL_ALGO_PATH");
  REFUSED(mscclRunAlgo(any, any, any, any, any, any, 0, ncclInt, 0, 0, ncclSum, 0, WHERE), ncclInvalidUsage,
          "mscclRunAlgo");
  REFUSED(mscclUnloadAlgo(0), ncclInvalidUsage, "mscclUnloadAlgo");
#else
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  REFUSED(ncclAllGatherConfig(BUFFERS, 1, ncclInt, WHERE, &config), ncclInvalidUsage, "no config");

  Team world = ncclTeamWorld(comms[1]), near = ncclTeamLsa(comms[1]);
  EXPECT(world.nRanks == RANKS && world.rank == 1 && world.stride == 1);
  EXPECT(near.nRanks == 1 && near.rank == 0 && near.stride == 1 && ncclTeamLsa(NULL).nRanks == 0);

  const ncclResult_t no = ncclInvalidUsage;
  REFUSED(ncclDevCommCreate(comms[r], any, any), no, "device API");
  REFUSED(ncclDevCommDestroy(comms[r], any), no, "device API");
  REFUSED(ncclGetLsaMultimemDevicePointer(any, 0, &any), no, "device API");
  REFUSED(ncclGetPeerDevicePointer(any, 0, 0, &any), no, "device API");
  REFUSED(ncclGetMultimemDeviceLeInfo(any, 0, any, any), no, "device API");
  REFUSED(ncclGetPeerDeviceLeInfo(any, 0, 0, any, any), no, "device API");
  REFUSED(ncclCommGetUniqueId(comms[r], any), no, "ncclCommGetUniqueId");
  REFUSED(ncclCommGrow(comms[r], 3, any, -1, any, any), no, "ncclCommGrow");
  REFUSED(ncclCommMemStats(comms[r], ncclStatGpuMemTotal, any), no, "ncclCommMemStats");
  REFUSED(ncclCommRevoke(comms[r], 0), no, "ncclCommRevoke");
  REFUSED(ncclPutSignal(any, 0, ncclInt, 1, any, 0, 0, 0, 0, WHERE), no, "ncclPutSignal");
  REFUSED(ncclSignal(1, 0, 0, 0, WHERE), no, "ncclSignal");
  REFUSED(ncclWaitSignal(0, any, WHERE), no, "ncclWaitSignal");
  REFUSED(ncclSetEncryption(any), no, "ncclSetEncryption");
#endif
}

#if IS_RCCL
static void uneven_all_to_all(void) {
  static const size_t sent[RANKS][RANKS] = {{1, 2}, {0, 1}}, received[RANKS][RANKS] = {{1, 0}, {2, 1}};
  static const size_t from[RANKS] = {3, 0}, to[RANKS] = {1, 0};
  __typeof__(ncclAllToAllv) ncclAlltoAllv;
  TOGETHER(ncclAllToAllv(inputs[r], sent[r], from, outputs[r], received[r], to, ncclInt, WHERE));
  EXPECT_OUTPUTS(0, 4, 0, 0, 11, 1, 2, 0);
  TOGETHER(ncclAlltoAllv(inputs[r], sent[r], from, outputs[r], received[r], to, ncclInt, WHERE));
  EXPECT_OUTPUTS(0, 4, 0, 0, 11, 1, 2, 0);
}

/* Each rank has a bias of its own, which is the second half of its input. */
#define BIASED(op, stream) ncclAllReduceWithBias(BUFFERS, 2, ncclInt, op, comms[r], stream, inputs[r] + 2)

static void biases(void) {
  TOGETHER(BIASED(ncclSum, streams[r]));
  EXPECT_OUTPUTS(15, 18, 0, 0, 25, 28);
  TOGETHER(BIASED(ncclMax, streams[r]));
  EXPECT_OUTPUTS(11, 12, 0, 0, 13, 14);
  TOGETHER(BIASED(ncclAvg, streams[r]));
  EXPECT_OUTPUTS(9, 11, 0, 0, 19, 21);
  TOGETHER(BIASED(ncclProd, r ? NULL : CU_STREAM_LEGACY));
  EACH_RANK OK(cuStreamSynchronize(NULL));
  EXPECT_OUTPUTS(33, 96, 0, 0, 143, 336);

  CUgraph graph;
  CUgraphExec executables[RANKS];
  EACH_RANK OK(cuStreamBeginCapture(streams[r], CU_STREAM_CAPTURE_MODE_GLOBAL));
  TOGETHER(BIASED(ncclSum, streams[r]));
  EACH_RANK OK(cuStreamEndCapture(streams[r], &graph) ||
               cuGraphInstantiateWithFlags(&executables[r], graph, 0) || cuGraphDestroy(graph));
  EXPECT_OUTPUTS(0);
  EACH_RANK OK(cuGraphLaunch(executables[r], streams[r]));
  EXPECT_OUTPUTS(15, 18, 0, 0, 25, 28);
  EACH_RANK OK(cuGraphExecDestroy(executables[r]));

  const int r = 0;
  ncclComm_t alone;
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart() || BIASED(ncclSum, streams[r]) || ncclGroupSimulateEnd(&info));
  OK(ncclGroupStart() || BIASED(ncclSum, streams[r]));
  REFUSED(ncclAllReduceWithBias(BUFFERS, 2, ncclInt, ncclSum, WHERE, NULL), ncclInvalidArgument, "NULL");
  REFUSED(ncclGroupEnd(), ncclInvalidArgument, "NULL");
  REFUSED(ncclAllReduceWithBias(BUFFERS, 2, ncclInt, ncclSum, WHERE, outputs[r]), ncclInvalidArgument, "overwrite");
  OK(ncclGroupStart());
  REFUSED(ncclAllReduceWithBias(BUFFERS, 2, ncclInt, ncclSum, WHERE, outputs[r] + 1), ncclInvalidArgument, "overlap");
  REFUSED(ncclGroupEnd(), ncclInvalidArgument, "overlap");
  EXPECT_OUTPUTS(0);
  OK(ncclCommInitAll(&alone, 1, NULL));
  OK(ncclAllReduceWithBias(BUFFERS, 2, ncclInt, ncclSum, alone, streams[r], inputs[r] + 2));
  EXPECT_OUTPUTS(4, 6);
  OK(ncclCommDestroy(alone));
}
#else
static void suspension(void) {
  const int r = 0;
  TOGETHER(ncclAllReduce(BUFFERS, 1, ncclInt, ncclMin, WHERE));
  OK(ncclCommSuspend(comms[r], NCCL_SUSPEND_MEM));
  REFUSED(ncclAllReduce(BUFFERS, 1, ncclInt, ncclSum, WHERE), ncclInvalidUsage, "suspended");
  OK(ncclCommResume(comms[r]));
  REFUSED(ncclCommResume(comms[r]), ncclInvalidUsage, "not suspended");
  EXPECT_OUTPUTS(1, 0, 0, 0, 1);
}
#endif

/* To RCCL on a gfx942 these are the fnuz types. */
static void float8(void) {
  for (ncclDataType_t type = ncclFloat8e4m3; type <= ncclFloat8e5m2; type++) {
    TOGETHER(ncclBroadcast(BUFFERS, 4, type, 1, WHERE));
    EXPECT_OUTPUTS(11, 0, 0, 0, 11);
    if (IS_RCCL) {
      const int r = 0;
      REFUSED(ncclAllReduce(BUFFERS, 4, type, ncclMax, WHERE), ncclInvalidArgument, "fnuz");
      REFUSED(ncclReduce(BUFFERS, 4, type, ncclSum, 0, WHERE), ncclInvalidArgument, "fnuz");
      REFUSED(ncclReduceScatter(BUFFERS, 4, type, ncclSum, WHERE), ncclInvalidArgument, "fnuz");
#if IS_RCCL
      REFUSED(ncclAllReduceWithBias(BUFFERS, 4, type, ncclSum, WHERE, inputs[r]), ncclInvalidArgument, "fnuz");
#endif
    } else {
      TOGETHER(ncclAllReduce(BUFFERS, 4, type, ncclMax, WHERE));
      EXPECT_OUTPUTS(11, 0, 0, 0, 11);
    }
  }
}

/* Checks what `made` says of itself and that it works, and destroys it. */
static void try_out(ncclComm_t made[RANKS], int first_rank) {
  EACH_RANK {
    int count, rank, device;
    OK(ncclCommCount(made[r], &count) || ncclCommUserRank(made[r], &rank) || ncclCommCuDevice(made[r], &device));
    EXPECT(count == RANKS && rank == (r ^ first_rank) && device == r);
#if !IS_RCCL
    Properties it = {sizeof it, NCCL_API_MAGIC, NCCL_VERSION_CODE, .deviceApiSupport = true};
    OK(ncclCommQueryProperties(made[r], &it));
    EXPECT(it.nRanks == count && it.rank == rank && it.cudaDev == r && !it.deviceApiSupport);
#endif
  }
  TOGETHER(ncclAllGather(BUFFERS, 1, ncclInt, made[r], streams[r]));
  TOGETHER(ncclCommFinalize(made[r]));
  int first = first_rank ? 11 : 1;
  EXPECT_OUTPUTS(first, 12 - first, 0, 0, first, 12 - first);
  EACH_RANK OK(ncclCommDestroy(made[r]));
}

static void communicators(void) {
  ncclComm_t made[RANKS];
  ncclUniqueId ids[3];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER, junk = {0};
  config.blocking = 0;
  for (int id = 0; id < 3; id++) OK(ncclGetUniqueId(&ids[id]));
  REFUSED(ncclCommInitRankConfig(made, 1, ids[0], 0, &junk), ncclInvalidArgument, "INITIALIZER");
  TOGETHER(ncclCommInitRank(&made[r], RANKS, ids[0], 1 - r));
  try_out(made, 1);
  TOGETHER(ncclCommInitRankConfig(&made[r], RANKS, ids[1], r, &config));
  try_out(made, 0);
  TOGETHER(ncclCommInitRankScalable(&made[r], RANKS, r, 1, &ids[2], &config));
  try_out(made, 0);
  TOGETHER(ncclCommSplit(comms[r], 7, -r, &made[r], NULL));
  try_out(made, 1);

  OK(ncclGetUniqueId(&ids[0]));
  REFUSED(ncclCommInitRankConfig(made, RANKS, ids[0], 1, &junk), ncclInvalidArgument, "INITIALIZER");
  REFUSED(ncclCommInitRank(made, RANKS, ids[0], 0), ncclRemoteError, "rank 1 failed during start-up");
}

/* Rank 1 aborts while rank 0 waits for it. Rank 0 is told, gives its buffers up, and goes on alone. */
static void failure(void) {
  int r = 0, count;
  void *handle;
  ncclWindow_t window;
  ncclResult_t state;
  OK(cuCtxSetCurrent(contexts[r]) || ncclCommRegister(comms[r], inputs[r], 4, &handle));
  OK(ncclCommWindowRegister(comms[r], inputs[r], 4, &window, NCCL_WIN_DEFAULT));
#if !IS_RCCL
  void *buffer;
  EXPECT(ncclWinGetUserPtr(comms[r], window, &buffer) == ncclSuccess && buffer == inputs[r]);
#endif
  EXPECT(ncclCommGetAsyncError(comms[r], &state) == ncclSuccess && state == ncclSuccess);
  OK(ncclAllReduce(BUFFERS, 1, ncclInt, ncclSum, WHERE) || ncclCommAbort(comms[1]));
  while (state == ncclSuccess) OK(ncclCommGetAsyncError(comms[r], &state));
  OK(cuStreamSynchronize(streams[r]));
  EXPECT(state == ncclRemoteError && strstr(ncclGetLastError(comms[r]), "rank 1"));
  EXPECT(strlen(ncclGetErrorString(state)) > 0);
  ncclComm_t alone;
  OK(ncclCommShrink(comms[r], &(int){1}, 1, &alone, NULL, NCCL_SHRINK_ABORT) || ncclCommAbort(comms[r]));
  OK(ncclCommDeregister(comms[r], handle) || ncclCommWindowDeregister(comms[r], window));
  EXPECT(ncclCommCount(alone, &count) == ncclSuccess && count == 1);
  OK(ncclAllReduce(BUFFERS, 2, ncclInt, ncclSum, alone, streams[r]) || ncclCommDestroy(alone));
  EXPECT_OUTPUTS(1, 2);
}

int main(void) {
  int version;
  EXPECT(ncclGetVersion(&version) == ncclSuccess && version >= NCCL_VERSION(2, 28, 0));
  OK(cuInit(0));
  for (int r = 0; r < RANKS; r++) OK(cuDevicePrimaryCtxRetain(&contexts[r], r));
  EACH_RANK {
    int values[WORDS] = {10 * r + 1, 10 * r + 2, 10 * r + 3, 10 * r + 4};
    OK(cuStreamCreate(&streams[r], CU_STREAM_NON_BLOCKING));
    OK(ncclMemAlloc((void **)&inputs[r], sizeof values) || ncclMemAlloc((void **)&outputs[r], sizeof values));
    OK(cuMemcpyHtoDAsync((CUdeviceptr)inputs[r], values, sizeof values, streams[r]));
    OK(cuMemsetD32Async((CUdeviceptr)outputs[r], 0, WORDS, streams[r]));
  }
  OK(ncclCommInitAll(comms, RANKS, NULL));
  collectives();
  operators();
  graphs();
  refusals();
  float8();
#if IS_RCCL
  uneven_all_to_all();
  biases();
  ncclResetDebugInit();
#else
  suspension();
#endif
  communicators();
  failure();
  EACH_RANK OK(ncclMemFree(inputs[r]) || ncclMemFree(outputs[r]) || cuStreamDestroy(streams[r]));
  return 0;
}
