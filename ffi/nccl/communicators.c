/* Making communicators, asking about them and ending them. A handle is anyccl's own. */

#include <stdlib.h>
#include <string.h>

#include "abi.h"

/* A config's fields tune NCCL's own kernels and transports. One that asks not to block is served
 * too, since a call may always end before it returns. */
static bool is_good(const void *config) {
  return !config || is_initialised(config, NCCL_MAGIC, sizeof(ncclPreamble));
}

static ncclResult_t check_config(const void *config) {
  if (is_good(config)) return anycclSuccess;
  return refuse(anycclInvalidArgument, "the config did not come from NCCL_CONFIG_INITIALIZER");
}

EXPORT ncclResult_t ncclGetUniqueId(anycclUniqueId *id) {
  anycclConfig_t ours = on_backend();
  return translate(anycclGetUniqueIdConfig(id, &ours));
}

EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks, anycclUniqueId id, int rank,
                                           const void *config) {
  HostLabel label;
  anycclConfig_t ours = for_rank(rank, &label);
  /* A rank with a bad config still joins, with one that anyccl refuses, so that its peers are told. */
  if (!is_good(config)) ours.magic = 0;
  ncclResult_t joined = translate(anycclCommInitRankConfig(comm, ranks, id, rank, &ours));
  return is_good(config) ? joined : check_config(config);
}

EXPORT ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, anycclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, ranks, id, rank, NULL);
}

/* Every rank has the same list, and one rendezvous serves them all. */
EXPORT ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int ranks, int rank, int id_count,
                                             const anycclUniqueId *ids, const void *config) {
  if (id_count < 1 || !ids) {
    return refuse(anycclInvalidArgument, "ncclCommInitRankScalable: there is no id");
  }
  return ncclCommInitRankConfig(comm, ranks, ids[0], rank, config);
}

EXPORT ncclResult_t ncclCommInitAll(ncclComm_t *comms, int count, const int *devices) {
  anycclConfig_t ours = for_all_ranks();
  /* With no list, rank r has device r, whatever ANYCCL_DEVICE says. */
  int *in_order = devices || count < 1 ? NULL : calloc((size_t)count, sizeof *in_order);
  for (int rank = 0; in_order && rank < count; rank++) in_order[rank] = rank;
  anycclResult_t result = anycclCommInitAllConfig(comms, count, devices ? devices : in_order, &ours);
  free(in_order);
  return translate(result);
}

EXPORT ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child,
                                  const void *config) {
  ncclResult_t checked = check_config(config);
  return checked ? checked : translate(anycclCommSplit(comm, color, key, child, NULL));
}

EXPORT ncclResult_t ncclCommShrink(ncclComm_t comm, const int *excluded, int count, ncclComm_t *child,
                                   const void *config, int flags) {
  ncclResult_t checked = check_config(config);
  return checked ? checked : translate(anycclCommShrink(comm, excluded, count, child, NULL, flags));
}

EXPORT ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return comm ? translate(anycclCommSynchronize(comm)) : anycclSuccess;
}

/* A program may exit next, and its peers must still get what it has sent. */
EXPORT ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  anycclResult_t drained = comm ? anycclCommDrain(comm) : anycclSuccess;
  forget_suspension(comm);
  anycclResult_t destroyed = anycclCommDestroy(comm);
  return translate(destroyed ? destroyed : drained);
}

EXPORT ncclResult_t ncclCommAbort(ncclComm_t comm) {
  forget_suspension(comm);
  return translate(anycclCommAbort(comm));
}

EXPORT ncclResult_t ncclCommCount(ncclComm_t comm, int *count) {
  return translate(anycclCommCount(comm, count));
}

EXPORT ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) {
  return translate(anycclCommUserRank(comm, rank));
}

EXPORT ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device) {
  return translate(anycclCommDevice(comm, device));
}

EXPORT ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties) {
  if (!is_initialised(properties, NCCL_MAGIC, sizeof *properties)) {
    return refuse(anycclInvalidArgument,
                  "the properties did not come from NCCL_COMM_PROPERTIES_INITIALIZER");
  }
  memset(properties + 1, 0, properties->preamble.size - sizeof *properties);
  /* Only NVML knows its own numbering. */
  properties->nvmlDev = -1;
  anycclResult_t result = anycclCommUserRank(comm, &properties->rank);
  if (!result) result = anycclCommCount(comm, &properties->nRanks);
  if (!result) result = anycclCommDevice(comm, &properties->cudaDev);
  return translate(result);
}

/* For a communicator that cannot be asked, a team has no ranks. */
EXPORT ncclTeam_t ncclTeamWorld(ncclComm_t comm) {
  ncclTeam_t team = {.stride = 1};
  bool failed = anycclCommCount(comm, &team.nRanks) || anycclCommUserRank(comm, &team.rank);
  return failed ? (ncclTeam_t){0} : team;
}

/* The ranks whose windows a kernel can address. With no device API, that is this one alone. */
EXPORT ncclTeam_t ncclTeamLsa(ncclComm_t comm) {
  int ranks = ncclTeamWorld(comm).nRanks > 0;
  return (ncclTeam_t){.nRanks = ranks, .stride = ranks};
}
