/* The vendor's headers. The programs are written for CUDA, and as is usual a build for AMD renames its calls. */

#ifdef __HIP_PLATFORM_AMD__

#include <rccl/rccl.h>

typedef hipDeviceptr_t CUdeviceptr;
typedef hipGraph_t CUgraph;
typedef hipGraphExec_t CUgraphExec;
typedef hipStream_t CUstream, cudaStream_t;
/* HIP has a current device in place of contexts. */
typedef int CUcontext;

#define CU_STREAM_CAPTURE_MODE_GLOBAL hipStreamCaptureModeGlobal
#define CU_STREAM_LEGACY hipStreamLegacy
#define CU_STREAM_NON_BLOCKING hipStreamNonBlocking

#define cuCtxSetCurrent hipSetDevice
#define cuDevicePrimaryCtxRetain(context, device) (*(context) = (device), hipSuccess)
#define cuGraphDestroy hipGraphDestroy
#define cuGraphExecDestroy hipGraphExecDestroy
#define cuGraphInstantiateWithFlags hipGraphInstantiateWithFlags
#define cuGraphLaunch hipGraphLaunch
#define cuInit hipInit
#define cuMemAlloc hipMalloc
#define cuMemcpyDtoH(...) hipMemcpy(__VA_ARGS__, hipMemcpyDeviceToHost)
#define cuMemcpyHtoD(...) hipMemcpy(__VA_ARGS__, hipMemcpyHostToDevice)
#define cuMemcpyHtoDAsync(to, from, bytes, on) hipMemcpyAsync(to, from, bytes, hipMemcpyHostToDevice, on)
#define cuMemFree hipFree
#define cuMemsetD32Async hipMemsetD32Async
#define cuStreamBeginCapture hipStreamBeginCapture
#define cuStreamCreate hipStreamCreateWithFlags
#define cuStreamDestroy hipStreamDestroy
#define cuStreamEndCapture hipStreamEndCapture
#define cuStreamSynchronize hipStreamSynchronize

#else

#include <cuda.h>
#include <nccl.h>

#endif
