/* An all-reduce fails. The first argument says what the program does next, and the second whether
 * the peer is killed during the call, is dead before it, or the driver refuses a launch. */

#define _POSIX_C_SOURCE 200809L

#include <cuda.h>
#include <nccl.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

enum { COUNT = 1000 };

static CUstream stream;
static CUdeviceptr buffer;

static ncclResult_t sum(ncclComm_t comm) {
  return ncclAllReduce((void *)buffer, (void *)buffer, COUNT, ncclInt, ncclSum, comm, stream);
}

/* The first call opens the links, so the second does not need the peer in order to return. */
static ncclComm_t join(ncclUniqueId id, int rank) {
  CUcontext context;
  ncclComm_t comm;
  OK(cuInit(0) || cuDevicePrimaryCtxRetain(&context, rank) || cuCtxSetCurrent(context));
  OK(ncclCommInitRank(&comm, 2, id, rank));
  OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) || cuMemAlloc(&buffer, 4 * COUNT));
  OK(sum(comm) || cuStreamSynchronize(stream));
  return comm;
}

static void go_on_alone(ncclComm_t comm) {
  ncclComm_t alone;
  int peer = 1;
  OK(ncclCommShrink(comm, &peer, 1, &alone, NULL, NCCL_SHRINK_DEFAULT) || ncclCommDestroy(comm));
  OK(sum(alone) || cuStreamSynchronize(stream) || ncclCommDestroy(alone));
}

int main(int argc, char **argv) {
  ncclUniqueId id;
  int ends[2];
  EXPECT(argc == 3 && socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  pid_t peer = fork();
  EXPECT(peer >= 0);
  if (peer == 0) {
    close(ends[1]);
    EXPECT(read(ends[0], &id, sizeof id) == sizeof id);
    join(id, 1);
    EXPECT(write(ends[0], "", 1) == 1);
    /* It stays until it is killed, or its parent ends. */
    _exit((int)read(ends[0], &id, 1));
  }
  close(ends[0]);
  OK(ncclGetUniqueId(&id));
  EXPECT(write(ends[1], &id, sizeof id) == sizeof id);
  ncclComm_t comm = join(id, 0);
  /* Otherwise the failure could catch the peer in its first call. */
  EXPECT(read(ends[1], &id, 1) == 1);
  const char *how = argv[1];
  int is_killed = strcmp(argv[2], "refused"), is_dead_first = !strcmp(argv[2], "dead");
  ncclResult_t expected = is_killed ? ncclRemoteError : ncclSystemError;
  if (!is_dead_first) OK(sum(comm));
  if (is_killed) EXPECT(kill(peer, SIGKILL) == 0 && waitpid(peer, NULL, 0) == peer);

  /* The call itself gives the error if the death is known by then. */
  ncclResult_t state = is_dead_first ? sum(comm) : ncclSuccess;
  if (!strcmp(how, "waits") && state == ncclSuccess) {
    EXPECT(cuStreamSynchronize(stream) == CUDA_ERROR_LAUNCH_FAILED);
    EXPECT(ncclCommDestroy(comm) == expected);
  } else if (!strcmp(how, "destroys")) {
    EXPECT(ncclCommDestroy(comm) == expected);
    EXPECT(strstr(ncclGetLastError(NULL), is_killed ? "rank 1" : "cuLaunchKernel"));
    OK(cuStreamSynchronize(stream));
  } else {
    if (!strcmp(how, "finalizes")) state = ncclCommFinalize(comm);
    while (!strcmp(how, "polls") && state == ncclSuccess) {
      CUresult query = cuStreamQuery(stream);
      OK(ncclCommGetAsyncError(comm, &state));
      EXPECT(query == CUDA_ERROR_NOT_READY);
    }
    OK(cuStreamSynchronize(stream));
    if (!strcmp(how, "asks-later")) OK(ncclCommGetAsyncError(comm, &state));
    EXPECT(state == expected);
    go_on_alone(comm);
  }
  return 0;
}
