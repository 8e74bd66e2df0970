/*
 * Runs the kernels of kernels.c: on NVIDIA or AMD GPUs, given their code, or else as the host's C. It
 * finds the driver at run time, so it builds with no toolkit.
 *
 *   cc launch.c rounds.c -o launch -ldl $(pkg-config --cflags --libs anyccl)
 *   ANYCCL_BACKEND=cuda anyccl run -n 4 -- ./launch kernels.ptx
 *   ANYCCL_BACKEND=rocm anyccl run -n 4 -- ./launch kernels.gfx942.hsaco
 *   ANYCCL_BACKEND=host anyccl run -n 4 -- ./launch
 */

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.c"
#include "rounds.h"

enum { BLOCK = 256, IMAGE_BYTES = 1 << 20 };

/* These three are the same in CUDA and in HIP. */
static int (*load_module)(void **module, const void *image);
static int (*get_function)(void **function, void *module, const char *name);
static int (*launch_kernel)(void *function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                            unsigned shared_bytes, void *stream, void **arguments, void **extra);
/* By collective. They stay null on the host. */
static void *functions[2];

static void require(int holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "launch: %s failed\n", what);
  exit(EXIT_FAILURE);
}

#define FIND(pointer, name) require((*(void **)&pointer = dlsym(driver, name)) != NULL, name)
#define CALL(call) require(call == 0, #call)

static void open_cuda(int index) {
  int (*get_device)(int *device, int index), (*retain_context)(void **context, int device);
  int (*set_context)(void *context), device;
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
  require(driver != NULL, "loading libcuda.so.1");
  FIND(get_device, "cuDeviceGet");
  FIND(retain_context, "cuDevicePrimaryCtxRetain");
  FIND(set_context, "cuCtxSetCurrent");
  FIND(load_module, "cuModuleLoadData");
  FIND(get_function, "cuModuleGetFunction");
  FIND(launch_kernel, "cuLaunchKernel");
  CALL(get_device(&device, index));
  CALL(retain_context(&context, device));
  CALL(set_context(context));
}

static void open_hip(int index) {
  int (*set_device)(int index);
  void *driver = dlopen("libamdhip64.so.7", RTLD_NOW);
  if (!driver) driver = dlopen("libamdhip64.so.6", RTLD_NOW);
  require(driver != NULL, "loading libamdhip64.so");
  FIND(set_device, "hipSetDevice");
  FIND(load_module, "hipModuleLoadData");
  FIND(get_function, "hipModuleGetFunction");
  FIND(launch_kernel, "hipModuleLaunchKernel");
  CALL(set_device(index));
}

static void load_kernels(const char *path, const Job *job) {
  char *image = calloc(IMAGE_BYTES, 1);
  FILE *file = fopen(path, "rb");
  void *module;
  int index;
  require(image && file && fread(image, 1, IMAGE_BYTES - 1, file) > 0 && fclose(file) == 0,
          "reading the kernels");
  check(anycclCommDevice(job->comm, &index));
  (strstr(path, ".hsaco") ? open_hip : open_cuda)(index);
  CALL(load_module(&module, image));
  /* Loading a kernel may wait for a running one, so both are loaded now. */
  CALL(get_function(&functions[ALL_GATHER], module, "all_gather"));
  CALL(get_function(&functions[REDUCE_SCATTER], module, "reduce_scatter"));
  free(image);
}

static void launch(Collective collective, const Job *job, unsigned round) {
  void *window, *stream;
  float *input = job->input, *output = job->output;
  int count = COUNT;
  void *arguments[] = {&window, &input, &output, &count, &round};
  /* This fails, with the reason, for a peer that the kernels could not reach. */
  for (int peer = 0; peer < job->size; peer++) {
    check(anycclWindowPeerPointer(job->window, peer, &window));
  }
  check(anycclWindowDescriptor(job->window, &window));
  if (functions[collective]) {
    check(anycclStreamGetNative(job->stream, &stream));
    CALL(launch_kernel(functions[collective], 1, 1, 1, BLOCK, 1, 1, 0, stream, arguments, NULL));
    return;
  }
  check(anycclStreamSynchronize(job->stream));
  if (collective == ALL_GATHER) all_gather(window, input, output, count, round);
  if (collective == REDUCE_SCATTER) reduce_scatter(window, input, output, count);
}

static void gather_round(const Job *job, unsigned round) { launch(ALL_GATHER, job, round); }

static void reduce_round(const Job *job, unsigned round) { launch(REDUCE_SCATTER, job, round); }

int main(int argc, char **argv) {
  Job job = join();
  if (argc > 1) load_kernels(argv[1], &job);
  compare_rounds(job, ALL_GATHER, gather_round, "all-gather kernel");
  compare_rounds(job, REDUCE_SCATTER, reduce_round, "reduce-scatter kernel");
  leave(job);
  return 0;
}
