/* NCCL's binary interface, as far as the drop-in serves it. Its enums have anyccl's values. RCCL has
 * the same one, so each drop-in is this folder and one file of vendors/. */

#ifndef ANYCCL_NCCL_ABI_H
#define ANYCCL_NCCL_ABI_H

#include <anyccl.h>
#include <stdbool.h>

#define EXPORT __attribute__((visibility("default")))

/* Clients turn features on by it. This is the first release with all that they need. */
#define NCCL_VERSION_CODE 22907
#define NCCL_MAGIC 0xcafebeefu
#define NCCL_SIMULATION_MAGIC 0x74685283u
#define NCCL_TYPES 12

typedef anycclResult_t ncclResult_t;
typedef anycclComm_t ncclComm_t;
typedef void *cudaStream_t;

/* How every struct that grows by release begins. */
typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
} ncclPreamble;

typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  float estimatedTime;
} ncclSimInfo_t;

/* What follows these says which parts of the device API there are. */
typedef struct {
  ncclPreamble preamble;
  int rank, nRanks, cudaDev, nvmlDev;
} ncclCommProperties_t;

typedef struct {
  int nRanks, rank, stride;
} ncclTeam_t;

typedef struct {
  /* The library that this one stands in for, and anyccl's backend for its GPUs. */
  const char *library, *backend;
  /* The driver's files, best first and then null, and its names for four functions. */
  const char *drivers[3];
  const char *init, *get_device, *get_device_count, *can_access_peer;
  /* Which of the default stream's two names it gets, so that a group knows them for one. */
  cudaStream_t default_stream;
  /* Whether the library's 8-bit floats are anyccl's on this device. Null if they always are. */
  bool (*has_our_float8)(int device);
} Vendor;

extern const Vendor vendor;

/* Null unless the program has loaded the driver. It stays loaded. */
void *driver_function(const char *name);

/* Gives NCCL's nearest code for what anyccl returned. */
ncclResult_t translate(anycclResult_t result);

/* Makes `why` this thread's last error, and fails its open group as NCCL does. */
ncclResult_t refuse(ncclResult_t result, const char *why);

/* As translate, for the calls that open and close a group. A group ends with its first refusal. */
ncclResult_t start_group(anycclResult_t started);
ncclResult_t end_group(anycclResult_t ended);

EXPORT ncclResult_t ncclGroupStart(void);
EXPORT ncclResult_t ncclGroupEnd(void);

/* Checks what all calls have, and wraps the stream. */
ncclResult_t wrap(anycclStream_t *wrapped, anycclDataType_t type, ncclComm_t comm, cudaStream_t stream);

/* A wrapper lasts for one call, since nothing says when the program destroys its stream. */
#define ON_STREAM(function, ...)                                           \
  {                                                                        \
    anycclStream_t wrapped;                                                \
    ncclResult_t result = wrap(&wrapped, type, comm, stream);              \
    if (result) return result;                                             \
    result = translate(function(__VA_ARGS__, comm, wrapped));              \
    anycclStreamDestroy(wrapped);                                          \
    return result;                                                         \
  }

#define BUFFERS const void *send, void *receive, size_t count, anycclDataType_t type
#define WHERE ncclComm_t comm, cudaStream_t stream

EXPORT ncclResult_t ncclAllReduce(BUFFERS, anycclRedOp_t op, WHERE);

/* Defines a call that only says why it is not served, whatever its arguments. */
#define REFUSED(name, why) \
  EXPORT ncclResult_t name(void) { return refuse(anycclInvalidUsage, #name ": " why); }

/* Whether a struct came from its initialiser, and has at least `size` bytes. */
bool is_initialised(const void *sized, unsigned int magic, size_t size);

typedef struct {
  char text[64];
} HostLabel;

void follow_nccl_debug(void);

/* Configs that follow NCCL's variables. That of a rank may point into `label`. */
anycclConfig_t on_backend(void);
anycclConfig_t on_current_device(void);
anycclConfig_t for_rank(int rank, HostLabel *label);
anycclConfig_t for_all_ranks(void);

bool is_suspended(ncclComm_t comm);
void forget_suspension(ncclComm_t comm);

#endif
