/* Collectives, sends, receives, groups and operators. */

#include "abi.h"

/* The other name for the null stream. */
#define LEGACY_STREAM ((cudaStream_t)1)

static ncclResult_t check_type(anycclDataType_t type) {
  if ((unsigned)type < NCCL_TYPES) return anycclSuccess;
  return refuse(anycclInvalidArgument, "the data type is none of NCCL's");
}

ncclResult_t wrap(anycclStream_t *wrapped, anycclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  if (!comm) return refuse(anycclInvalidArgument, "the communicator is NULL");
  if (is_suspended(comm)) return refuse(anycclInvalidUsage, "the communicator is suspended");
  if (check_type(type)) return anycclInvalidArgument;
  if (!stream || stream == LEGACY_STREAM) stream = vendor.default_stream;
  ncclResult_t result = translate(anycclStreamWrapNative(wrapped, stream, comm));
  return result ? refuse(result, NULL) : result;
}

/* Moving such numbers is fine, since that never looks at their bits. */
static ncclResult_t check_reducible(anycclDataType_t type, ncclComm_t comm) {
  int device;
  bool is_float8 = type == anycclFloat8e4m3 || type == anycclFloat8e5m2;
  if (!is_float8 || !vendor.has_our_float8 || anycclCommDevice(comm, &device)) return anycclSuccess;
  if (vendor.has_our_float8(device)) return anycclSuccess;
  return refuse(anycclInvalidArgument,
                "on this GPU and runtime the library's 8-bit floats are the fnuz ones, which anyccl "
                "can move but not reduce; convert them to a wider type");
}

#define REDUCING(...) \
  { if (check_reducible(type, comm)) return anycclInvalidArgument; ON_STREAM(__VA_ARGS__) }

EXPORT ncclResult_t ncclAllReduce(BUFFERS, anycclRedOp_t op, WHERE)
REDUCING(anycclAllReduce, send, receive, count, type, op)

EXPORT ncclResult_t ncclReduce(BUFFERS, anycclRedOp_t op, int root, WHERE)
REDUCING(anycclReduce, send, receive, count, type, op, root)

EXPORT ncclResult_t ncclReduceScatter(BUFFERS, anycclRedOp_t op, WHERE)
REDUCING(anycclReduceScatter, send, receive, count, type, op)

EXPORT ncclResult_t ncclBroadcast(BUFFERS, int root, WHERE)
ON_STREAM(anycclBroadcast, send, receive, count, type, root)

EXPORT ncclResult_t ncclBcast(void *buffer, size_t count, anycclDataType_t type, int root, WHERE)
ON_STREAM(anycclBroadcast, buffer, buffer, count, type, root)

EXPORT ncclResult_t ncclAllGather(BUFFERS, WHERE)
ON_STREAM(anycclAllGather, send, receive, count, type)

EXPORT ncclResult_t ncclAlltoAll(BUFFERS, WHERE)
ON_STREAM(anycclAlltoAll, send, receive, count, type)

EXPORT ncclResult_t ncclGather(BUFFERS, int root, WHERE)
ON_STREAM(anycclGather, send, receive, count, type, root)

EXPORT ncclResult_t ncclScatter(BUFFERS, int root, WHERE)
ON_STREAM(anycclScatter, send, receive, count, type, root)

EXPORT ncclResult_t ncclSend(const void *send, size_t count, anycclDataType_t type, int peer, WHERE)
ON_STREAM(anycclSend, send, count, type, peer)

EXPORT ncclResult_t ncclRecv(void *receive, size_t count, anycclDataType_t type, int peer, WHERE)
ON_STREAM(anycclRecv, receive, count, type, peer)

/* A later NCCL's forms with a config, which are the plain ones when that is NULL. */
#define UNLESS_CONFIGURED(function, ...)                                                     \
  {                                                                                          \
    if (!config) return function(send, receive, count, __VA_ARGS__, comm, stream);           \
    return refuse(anycclInvalidUsage, "this is anyccl, which takes no config for one call"); \
  }
#define CONFIG const void *config

EXPORT ncclResult_t ncclAllReduceConfig(BUFFERS, anycclRedOp_t op, WHERE, CONFIG)
UNLESS_CONFIGURED(ncclAllReduce, type, op)

EXPORT ncclResult_t ncclReduceConfig(BUFFERS, anycclRedOp_t op, int root, WHERE, CONFIG)
UNLESS_CONFIGURED(ncclReduce, type, op, root)

EXPORT ncclResult_t ncclReduceScatterConfig(BUFFERS, anycclRedOp_t op, WHERE, CONFIG)
UNLESS_CONFIGURED(ncclReduceScatter, type, op)

EXPORT ncclResult_t ncclBroadcastConfig(BUFFERS, int root, WHERE, CONFIG)
UNLESS_CONFIGURED(ncclBroadcast, type, root)

EXPORT ncclResult_t ncclAllGatherConfig(BUFFERS, WHERE, CONFIG)
UNLESS_CONFIGURED(ncclAllGather, type)

EXPORT ncclResult_t ncclAlltoAllConfig(BUFFERS, WHERE, CONFIG)
UNLESS_CONFIGURED(ncclAlltoAll, type)

EXPORT ncclResult_t ncclGatherConfig(BUFFERS, int root, WHERE, CONFIG)
UNLESS_CONFIGURED(ncclGather, type, root)

EXPORT ncclResult_t ncclScatterConfig(BUFFERS, int root, WHERE, CONFIG)
UNLESS_CONFIGURED(ncclScatter, type, root)

EXPORT ncclResult_t ncclGroupStart(void) { return start_group(anycclGroupStart()); }

EXPORT ncclResult_t ncclGroupEnd(void) { return end_group(anycclGroupEnd()); }

EXPORT ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info) {
  double seconds;
  ncclResult_t result = end_group(anycclGroupEstimateEnd(&seconds));
  if (!is_initialised(info, NCCL_SIMULATION_MAGIC, sizeof *info)) {
    return refuse(anycclInvalidArgument, "the info did not come from NCCL_SIM_INFO_INITIALIZER");
  }
  if (!result) info->estimatedTime = (float)(seconds * 1e6);
  return result;
}

EXPORT ncclResult_t ncclRedOpCreatePreMulSum(anycclRedOp_t *op, const void *scalar,
                                             anycclDataType_t type, anycclScalarResidence_t residence,
                                             ncclComm_t comm) {
  if (check_type(type)) return anycclInvalidArgument;
  return translate(anycclRedOpCreatePreMulSum(op, scalar, type, residence, comm));
}

EXPORT ncclResult_t ncclRedOpDestroy(anycclRedOp_t op, ncclComm_t comm) {
  return translate(anycclRedOpDestroy(op, comm));
}
