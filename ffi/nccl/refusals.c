/* What the drop-in does not serve. Each says so, whatever its arguments. */

#include "abi.h"

#define DEVICE_API(name) \
  REFUSED(name, "this is anyccl, which does not have NCCL's device API; it has windows of its own")

DEVICE_API(ncclDevCommCreate)
DEVICE_API(ncclDevCommDestroy)

/* The rest are here so that a PyTorch which was built for a later NCCL finds every name it links. */

DEVICE_API(ncclGetLsaMultimemDevicePointer)
DEVICE_API(ncclGetMultimemDeviceLeInfo)
DEVICE_API(ncclGetPeerDeviceLeInfo)
DEVICE_API(ncclGetPeerDevicePointer)

#define UNSERVED(name) REFUSED(name, "this is anyccl, whose drop-in does not have this call")

UNSERVED(ncclCommGetUniqueId)
UNSERVED(ncclCommGrow)
UNSERVED(ncclCommMemStats)
UNSERVED(ncclCommRevoke)
UNSERVED(ncclPutSignal)
UNSERVED(ncclSetEncryption)
UNSERVED(ncclSignal)
UNSERVED(ncclWaitSignal)
