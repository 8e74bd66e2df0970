// The reduction kernels, as CUDA C, HIP and OpenCL C.

#include "shim.h"

#include "chunk.h"

#include "arguments.h"

#define AFTER_EACH_FOLD                                                                   \
    KERNEL void TYPED(reduce_)(PARAMETERS) {                                              \
        FoldArgs args = ARGS_FROM_PARAMETERS;                                             \
        TYPED(fold_all_)(&args, count, head, vectors, THREAD_INDEX, THREAD_COUNT);        \
    }

#include "types.h"

#ifdef COMMON_TYPES
#include "quantize.h"
#endif
