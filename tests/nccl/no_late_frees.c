/* The drop-in as the vendor's library, for a run that holds its streams after it has dropped a communicator.
 *
 * NCCL frees within an abort, which anyccl makes at a safe moment. The drop-in would free later, on a thread
 * of its own, and a free keeps out the work that a held stream waits for. So here its communicators last
 * until the exit. */

#include <nccl.h>

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  (void)comm;
  return ncclSuccess;
}
