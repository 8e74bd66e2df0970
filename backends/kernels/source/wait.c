// A stream's wait for a counter, in HIP. HIP's own is a kernel too, but its comparison does not wrap around.

#include "shim.h"

KERNEL void wait_for_counter(const GLOBAL u32 *counter, u32 value) {
    while ((int)(__hip_atomic_load(counter, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM) - value) < 0) {
        __builtin_amdgcn_s_sleep(1);
    }
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}
