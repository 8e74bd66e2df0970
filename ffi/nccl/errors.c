/* The version, results and messages. */

#include <string.h>

#include "abi.h"

/* Null if this thread's last error was anyccl's own. */
static _Thread_local const char *last_refusal;

/* How many groups this thread has open, and the first refusal among them. */
static _Thread_local int depth;
static _Thread_local struct {
  ncclResult_t result;
  const char *why;
} in_group;

ncclResult_t translate(anycclResult_t result) {
  if (result != anycclSuccess) last_refusal = NULL;
  /* Some clients cannot hold a code that their release of NCCL lacks. */
  if (result == anycclTimeout) return anycclRemoteError;
  return result > anycclTimeout ? anycclInvalidUsage : result;
}

ncclResult_t refuse(ncclResult_t result, const char *why) {
  anycclGroupStart();
  anycclGroupCancel();
  last_refusal = why;
  if (depth > 0 && !in_group.why) in_group.result = result, in_group.why = why;
  return result;
}

ncclResult_t start_group(anycclResult_t started) {
  depth += started == anycclSuccess;
  return translate(started);
}

ncclResult_t end_group(anycclResult_t ended) {
  ncclResult_t result = translate(ended);
  if (depth == 0 || --depth > 0 || !in_group.why) return result;
  last_refusal = in_group.why;
  in_group.why = NULL;
  return in_group.result;
}

bool is_initialised(const void *sized, unsigned int magic, size_t size) {
  ncclPreamble preamble;
  if (!sized) return false;
  memcpy(&preamble, sized, sizeof preamble);
  return preamble.magic == magic && preamble.size >= size;
}

EXPORT ncclResult_t ncclGetVersion(int *version) {
  if (!version) return refuse(anycclInvalidArgument, "ncclGetVersion: version is NULL");
  *version = NCCL_VERSION_CODE;
  return anycclSuccess;
}

EXPORT const char *ncclGetErrorString(ncclResult_t result) { return anycclGetErrorString(result); }

EXPORT const char *ncclGetLastError(ncclComm_t comm) {
  anycclResult_t state = anycclSuccess;
  if (comm) anycclCommGetAsyncError(comm, &state);
  return last_refusal && state == anycclSuccess ? last_refusal : anycclGetLastError(comm);
}

EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  anycclResult_t result = anycclCommGetAsyncError(comm, error);
  if (result == anycclSuccess) *error = translate(*error);
  return translate(result);
}
