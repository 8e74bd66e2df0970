/* A rank of the mixed job that knows only its vendor's headers. Rank 0 writes the id to each argument, and
 * any other reads it from its one. */

#include "expect.h"
#include "gpu.h"

#define API(name) nccl##name
typedef cudaStream_t Stream;
#include "job.h"

static void upload(void *device, const float *values) {
  OK(cuMemcpyHtoD((CUdeviceptr)device, values, 4 * ALL));
}

static void download(float *values, const void *device) {
  OK(cuMemcpyDtoH(values, (CUdeviceptr)device, 4 * ALL));
}

int main(int argc, char **argv) {
  CUcontext context;
  OK(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 1) || cuCtxSetCurrent(context));
  ncclUniqueId id;
  int rank = atoi(getenv("RANK"));
  if (rank == 0) OK(ncclGetUniqueId(&id));
  for (int peer = 1; peer < argc; peer++) {
    FILE *pipe = fopen(argv[peer], rank ? "r" : "w");
    EXPECT(pipe && (rank ? fread(&id, sizeof id, 1, pipe) : fwrite(&id, sizeof id, 1, pipe)) == 1);
    OK(fclose(pipe));
  }
  ncclComm_t comm;
  CUdeviceptr input, output;
  OK(ncclCommInitRank(&comm, RANKS, id, rank));
  OK(cuMemAlloc(&input, 4 * ALL) || cuMemAlloc(&output, 4 * ALL));
  /* The default stream, which the copies also follow. */
  run_job(rank, comm, NULL, (void *)input, (void *)output);
  OK(cuMemFree(input) || cuMemFree(output) || ncclCommDestroy(comm));
  puts("right");
  return 0;
}
