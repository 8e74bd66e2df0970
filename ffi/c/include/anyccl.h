/*
 * anyccl: collective communication across hardware vendors. Valid as C99 and C++11.
 *
 * Generated from the Rust sources in ffi/c; do not edit.
 *
 * - Names, argument order and enum values are NCCL's, with the prefix `anyccl`.
 * - A pointer is NULL or valid for what the call does with it. A handle is NULL or came from this
 *   library. NULL is refused with anycclInvalidArgument unless it has a stated meaning.
 * - A `config` may always be NULL, which leaves every setting to the environment.
 * - A call that creates something stores NULL in its place if it fails.
 * - Any thread may make any call. Every rank makes a communicator's collectives in the same order.
 * - A call that is visibly wrong is refused before anything is sent, and the communicator stays
 *   usable. A peer that disagrees, dies or stays away fails the communicator for good.
 */

#ifndef ANYCCL_H
#define ANYCCL_H

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#define ANYCCL_MAJOR 0
#define ANYCCL_MINOR 1
#define ANYCCL_PATCH 0
#define ANYCCL_VERSION(major, minor, patch) ((major) * 10000 + (minor) * 100 + (patch))
#define ANYCCL_VERSION_CODE ANYCCL_VERSION(ANYCCL_MAJOR, ANYCCL_MINOR, ANYCCL_PATCH)

#define ANYCCL_COMM_NULL NULL

/** What the fields of an anycclConfig_t hold when they are unset. */
#define ANYCCL_CONFIG_UNDEF_INT INT_MIN
#define ANYCCL_CONFIG_UNDEF_PTR NULL

/** A config that sets nothing: `anycclConfig_t config = ANYCCL_CONFIG_INITIALIZER;` */
#define ANYCCL_CONFIG_INITIALIZER                                          \
  {                                                                        \
    sizeof(anycclConfig_t), ANYCCL_CONFIG_MAGIC, ANYCCL_VERSION_CODE,      \
    ANYCCL_CONFIG_UNDEF_PTR, /* backend */                                 \
    ANYCCL_CONFIG_UNDEF_INT, /* device */                                  \
    ANYCCL_CONFIG_UNDEF_INT, /* deterministic */                           \
    0.0,                     /* timeoutSeconds */                          \
    ANYCCL_CONFIG_UNDEF_PTR, /* transport */                               \
    ANYCCL_CONFIG_UNDEF_PTR, /* interfaces */                              \
    ANYCCL_CONFIG_UNDEF_PTR, /* hostId */                                  \
    ANYCCL_CONFIG_UNDEF_PTR, /* secret */                                  \
    ANYCCL_CONFIG_UNDEF_PTR, /* algorithm */                               \
    ANYCCL_CONFIG_UNDEF_PTR, /* pluginPath */                              \
    0,                       /* sliceBytes */                              \
    ANYCCL_CONFIG_UNDEF_INT, /* singleCopy */                              \
    ANYCCL_CONFIG_UNDEF_PTR, /* algorithmPath */                           \
    ANYCCL_CONFIG_UNDEF_PTR, /* trace */                                   \
    ANYCCL_CONFIG_UNDEF_PTR, /* runner */                                  \
    ANYCCL_CONFIG_UNDEF_PTR, /* tuning */                                  \
    ANYCCL_CONFIG_UNDEF_INT, /* releaseOnFailure */                        \
    0,                       /* reserved */                                \
    ANYCCL_CONFIG_UNDEF_INT, /* rdma */                                    \
    ANYCCL_CONFIG_UNDEF_INT, /* peerAccess */                              \
    ANYCCL_CONFIG_UNDEF_PTR, /* vendorLibrary */                           \
    ANYCCL_CONFIG_UNDEF_PTR, /* compress */                                \
    ANYCCL_CONFIG_UNDEF_PTR  /* encrypt */                                 \
  }

/** Marks a config that came from ANYCCL_CONFIG_INITIALIZER. */
#define ANYCCL_CONFIG_MAGIC 1634629987

/** The size of an anycclUniqueId. */
#define ANYCCL_UNIQUE_ID_BYTES 128

/** The colour of a rank that joins no part of a split. */
#define ANYCCL_SPLIT_NOCOLOR -1

/** A shrink that leaves the parent as it is. */
#define ANYCCL_SHRINK_DEFAULT 0

/** A shrink that first ends the parent's calls with anycclAborted. Its handle stays valid. */
#define ANYCCL_SHRINK_ABORT 1

/**
 * A shrink that goes on without a majority, if all its members pass this. Both sides of a broken
 * network may then go on. It may be combined with ANYCCL_SHRINK_ABORT.
 */
#define ANYCCL_SHRINK_MINORITY 2

/** No value that anyccl puts in a store is longer. */
#define ANYCCL_STORE_VALUE_BYTES 256

/** How many counters each rank has in a window. Each starts at 0. */
#define ANYCCL_WINDOW_SLOTS 16

/** What a call returns. After a failure, anycclGetLastError has the details. */
typedef enum {
  anycclSuccess = 0,
  /** The backend or its driver failed, whichever the vendor. */
  anycclUnhandledCudaError = 1,
  /** The operating system, or the caller's store, refused something. */
  anycclSystemError = 2,
  /** A bug in anyccl. */
  anycclInternalError = 3,
  /** An argument or a setting is wrong. Nothing was sent. */
  anycclInvalidArgument = 4,
  /** The call makes no sense at this point. */
  anycclInvalidUsage = 5,
  /** A peer died, left, aborted or could not be reached. */
  anycclRemoteError = 6,
  /** Not a failure: what was asked about has not happened yet. */
  anycclInProgress = 7,
  /** Start-up or a call went without progress for longer than the timeout. */
  anycclTimeout = 8,
  /** Ranks disagree about a call or a setting. */
  anycclMismatch = 9,
  /** This rank aborted the communicator. */
  anycclAborted = 10,
  /** The backend or the library cannot do this. */
  anycclUnsupported = 11,
  anycclNumResults = 12,
} anycclResult_t;

/** The type of a buffer's elements. */
typedef enum {
  anycclInt8 = 0,
  anycclUint8 = 1,
  anycclInt32 = 2,
  anycclUint32 = 3,
  anycclInt64 = 4,
  anycclUint64 = 5,
  anycclFloat16 = 6,
  anycclFloat32 = 7,
  anycclFloat64 = 8,
  anycclBfloat16 = 9,
  anycclFloat8e4m3 = 10,
  anycclFloat8e5m2 = 11,
  anycclInt16 = 12,
  anycclUint16 = 13,
  anycclNumTypes = 14,
} anycclDataType_t;

/** How a reduction combines the ranks' values. Integers wrap. */
typedef enum {
  anycclSum = 0,
  anycclProd = 1,
  /** NaN if any input is, as is anycclMin. */
  anycclMax = 2,
  anycclMin = 3,
  /** The sum divided by the number of ranks; toward zero for integers. */
  anycclAvg = 4,
  /** Operators from anycclRedOpCreatePreMulSum count up from here. */
  anycclNumOps = 5,
  /** The bitwise operators take integers only. No created operator reaches their values. */
  anycclBitAnd = 2147418112,
  anycclBitOr = 2147418113,
  anycclBitXor = 2147418114,
  anycclMaxRedOp = 2147483647,
} anycclRedOp_t;

/** Where the scalar of anycclRedOpCreatePreMulSum is, and when it is read. */
typedef enum {
  /** In device memory. Each call that uses it first waits for its stream, then reads it. */
  anycclScalarDevice = 0,
  /** In host memory. It is read once, when the operator is created. */
  anycclScalarHostImmediate = 1,
} anycclScalarResidence_t;

typedef struct anycclComm anycclComm;

typedef struct anycclEvent anycclEvent;

typedef struct anycclStream anycclStream;

typedef struct anycclWindow anycclWindow;

/** One rank's membership of a set of ranks that communicate. */
typedef anycclComm *anycclComm_t;

/** A queue of work on a device that runs in order, while the caller goes on. */
typedef anycclStream *anycclStream_t;

/** An address and a secret, with which the ranks of one communicator meet. */
typedef struct {
  char internal[ANYCCL_UNIQUE_ID_BYTES];
} anycclUniqueId;

/**
 * Settings for a new communicator. Start from ANYCCL_CONFIG_INITIALIZER, which sets none.
 *
 * A field that is set beats the environment variable beside it. Strings are copied, and an empty
 * one is unset. Later releases add fields only at the end.
 */
typedef struct {
  /** This and the next two belong to the initialiser. */
  size_t size;
  unsigned int magic;
  unsigned int version;
  /** ANYCCL_BACKEND: a backend's name, a plug-in's name or path, or "auto". */
  const char *backend;
  /** ANYCCL_DEVICE: the device's index in its backend. */
  int device;
  /** ANYCCL_DETERMINISTIC: 1 to make each element one fold in rank order, or 0. */
  int deterministic;
  /** ANYCCL_TIMEOUT: how long start-up or a call may go without progress. 0 is unset. */
  double timeoutSeconds;
  /** ANYCCL_TRANSPORT: "auto", "shm", "tcp" or "ofi". */
  const char *transport;
  /** ANYCCL_IFNAME: network interfaces, separated by commas, best first. */
  const char *interfaces;
  /** ANYCCL_HOST_ID: ranks with different labels count as being on different hosts. */
  const char *hostId;
  /** ANYCCL_SECRET: what a rank must know to join by address, file or store. */
  const char *secret;
  /** ANYCCL_ALGO: an algorithm's or a plan's name, or "auto" to choose by size. */
  const char *algorithm;
  /** ANYCCL_PLUGIN_PATH: absolute folders to search for plug-ins, separated by colons. */
  const char *pluginPath;
  /** ANYCCL_SLICE_BYTES: the most that one message carries. 0 is unset. */
  size_t sliceBytes;
  /** ANYCCL_SINGLE_COPY: 1 to have CPU ranks read each other's buffers where they can, or 0. */
  int singleCopy;
  /** ANYCCL_ALGO_PATH: MSCCL files, and folders of them, separated by colons. */
  const char *algorithmPath;
  /** ANYCCL_TRACE: a folder to record this rank's calls into. */
  const char *trace;
  /** ANYCCL_RUNNER: "auto", "kernel" or "commands". */
  const char *runner;
  /** ANYCCL_TUNING: tables from `anyccl tune`, separated by colons. */
  const char *tuning;
  /**
   * ANYCCL_RELEASE_ON_FAILURE: 1 if the program calls anycclCommGetAsyncError after each wait
   * through its GPU vendor's API, so that a stream may go on at once behind a failed call; or 0.
   */
  int releaseOnFailure;
  /** It is ignored. An earlier release's struct has padding here. */
  int reserved;
  /** ANYCCL_RDMA: 0 to keep the "auto" transport to TCP between hosts, or 1. */
  int rdma;
  /** ANYCCL_PEER_ACCESS: 0 to send this rank's payloads through host memory, or 1. */
  int peerAccess;
  /** ANYCCL_VENDOR_LIBRARY: "off", "auto", or the path of a library such as NCCL. */
  const char *vendorLibrary;
  /** ANYCCL_COMPRESS: "off", "fp8" or "int8". */
  const char *compress;
  /** ANYCCL_ENCRYPT: "auto" for TCP between hosts, "1" for every TCP connection, or "0". */
  const char *encrypt;
} anycclConfig_t;

/**
 * A key-value store of the caller's that all ranks share.
 *
 * The callbacks run on a thread of the library's, one at a time for each rank, and never after
 * that rank's initialisation has ended. They may block for a round trip to the store, and must
 * not throw. Any result not named here fails the initialisation with anycclSystemError.
 */
typedef struct {
  /** sizeof(anycclStore_t). Later releases add fields only at the end. */
  size_t size;
  /** Passed to each callback. */
  void *context;
  /** Stores a value, replacing any other, and returns anycclSuccess. */
  anycclResult_t (*set)(void *context, const char *key, const void *value, size_t bytes);
  /**
   * Copies a key's value, sets `*bytes` to its length and returns anycclSuccess. If the key is
   * not there yet, it returns anycclInProgress without waiting.
   */
  anycclResult_t (*get)(void *context, const char *key, void *value, size_t capacity,
                        size_t *bytes);
} anycclStore_t;

/** A point in a stream, which other streams and the host can wait for. */
typedef anycclEvent *anycclEvent_t;

/**
 * Memory of one size on every rank, which any rank can read and write with no call on its owner,
 * and counters for signals. Offsets are in bytes. A group does not defer a call on a window.
 */
typedef anycclWindow *anycclWindow_t;

/** NCCL's other names for some data types. */
#define anycclChar anycclInt8
#define anycclInt anycclInt32
#define anycclHalf anycclFloat16
#define anycclFloat anycclFloat32
#define anycclDouble anycclFloat64

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Version and errors --------------------------------------------------------------------- */

/** Gives the ANYCCL_VERSION_CODE of the library that is loaded. */
anycclResult_t anycclGetVersion(int *version);

/** A few fixed words for a result. Never NULL. */
const char *anycclGetErrorString(anycclResult_t result);

/**
 * The whole message of an error: the one that has failed `comm`, if one has, and otherwise the
 * last one on this thread. `comm` may be NULL. With no error the message is empty.
 *
 * The text stays valid until this thread ends or has had eight more errors.
 */
const char *anycclGetLastError(anycclComm_t comm);

/**
 * Sets how much the whole process logs, in place of ANYCCL_LOG: "off", "error", "warn", "info" or
 * "debug".
 */
anycclResult_t anycclSetLogLevel(const char *level);

/* ---- Creating communicators -------------------------------------------------------------------
 *
 * A rank that joins or splits blocks until all are there. Inside a group it returns at once and
 * anycclGroupEnd stores the handle, so the place for the handle must last until then.
 */

/**
 * Makes an id, whose bytes the caller hands to every rank. This process need not be a rank, but
 * must live until all have joined.
 */
anycclResult_t anycclGetUniqueId(anycclUniqueId *uniqueId);

/** As anycclGetUniqueId, listening on the config's interfaces. */
anycclResult_t anycclGetUniqueIdConfig(anycclUniqueId *uniqueId, const anycclConfig_t *config);

/**
 * Joins the ranks that a launcher started, such as `anyccl run`, torchrun, mpirun or srun. With
 * no launcher the process is a world of one.
 */
anycclResult_t anycclCommInitFromEnv(anycclComm_t *comm);

/** As anycclCommInitFromEnv, with settings. */
anycclResult_t anycclCommInitFromEnvConfig(anycclComm_t *comm, const anycclConfig_t *config);

/** Joins as `rank` of the `nranks` ranks that have `commId`. */
anycclResult_t anycclCommInitRank(anycclComm_t *comm, int nranks, anycclUniqueId commId, int rank);

/** As anycclCommInitRank, with settings. */
anycclResult_t anycclCommInitRankConfig(anycclComm_t *comm, int nranks, anycclUniqueId commId,
                                        int rank, const anycclConfig_t *config);

/**
 * Joins at "tcp://host:port", where rank 0 listens, or through "file://path", which rank 0 writes
 * and removes.
 */
anycclResult_t anycclCommInitRankUrl(anycclComm_t *comm, int nranks, const char *url, int rank,
                                     const anycclConfig_t *config);

/** Joins through the caller's store, under a `key` that no other communicator is starting with. */
anycclResult_t anycclCommInitRankStore(anycclComm_t *comm, int nranks, const anycclStore_t *store,
                                       const char *key, int rank, const anycclConfig_t *config);

/**
 * Creates all `ndev` ranks of a communicator in this process, at once even inside a group. Rank
 * `i` goes to `comms[i]` and uses device `devlist[i]`. A NULL list deals the devices in turn.
 */
anycclResult_t anycclCommInitAll(anycclComm_t *comms, int ndev, const int *devlist);

/** As anycclCommInitAll, with settings. */
anycclResult_t anycclCommInitAllConfig(anycclComm_t *comms, int ndev, const int *devlist,
                                       const anycclConfig_t *config);

/**
 * Makes one communicator for each `color`, ordered by `key` and then by rank in `comm`. Every rank
 * must call it. One that passes ANYCCL_SPLIT_NOCOLOR gets NULL.
 *
 * The new communicator is independent of `comm`, from which it takes whatever `config` leaves
 * unset.
 */
anycclResult_t anycclCommSplit(anycclComm_t comm, int color, int key, anycclComm_t *newcomm,
                               const anycclConfig_t *config);

/* ---- Communicators -------------------------------------------------------------------------- */

/** Gives the number of ranks. */
anycclResult_t anycclCommCount(anycclComm_t comm, int *count);

/** Gives this rank's number, from 0. */
anycclResult_t anycclCommUserRank(anycclComm_t comm, int *rank);

/** Gives the index of this rank's device, as its backend numbers them. */
anycclResult_t anycclCommDevice(anycclComm_t comm, int *device);

/**
 * Gives the error that has failed the communicator for good, or anycclSuccess. It waits for no call,
 * but just after a failure it waits while the peers are asked and told. So do anycclCommGuiltyRanks
 * and anycclCommReport. With no call in progress it also gives a peer's death, which by itself
 * fails only the calls that need more from that peer.
 */
anycclResult_t anycclCommGetAsyncError(anycclComm_t comm, anycclResult_t *asyncError);

/**
 * Waits until the calls that have been made so far have ended, on whatever streams, or until the
 * communicator has failed. It does not wait for the replays of a graph.
 */
anycclResult_t anycclCommSynchronize(anycclComm_t comm);

/**
 * Waits as anycclCommSynchronize does, for a program that is about to destroy the communicator. It
 * returns a failure only if a call has failed and the program has yet to be told.
 */
anycclResult_t anycclCommDrain(anycclComm_t comm);

/**
 * Gives up the communicator, without waiting. Calls that are already running, on a stream or
 * listed in a group still run to their end. NULL is ignored.
 */
anycclResult_t anycclCommDestroy(anycclComm_t comm);

/**
 * Fails the communicator and gives it up, without waiting. NULL is ignored.
 *
 * Its calls, on any thread or stream, end with anycclAborted; their buffers are free once they
 * have. Peers that wait for this rank get anycclRemoteError.
 */
anycclResult_t anycclCommAbort(anycclComm_t comm);

/* ---- Recovery ------------------------------------------------------------------------------- */

/**
 * Gives the ranks that the error which has failed `comm` blames, in order, and how many there are:
 * none if there is no error, or if it is this rank's own. `ranks` has room for anycclCommCount.
 */
anycclResult_t anycclCommGuiltyRanks(anycclComm_t comm, int *ranks, int *count);

/**
 * Writes the flight recorder, for people to read: after a failure, a table of where every rank
 * was; and at any time, this rank's last calls.
 *
 * As with snprintf, `text` gets at most `capacity` bytes, the last of them 0, and may be NULL if
 * that is none. `length`, unless NULL, gets the whole report's length without the 0.
 */
anycclResult_t anycclCommReport(anycclComm_t comm, char *text, size_t capacity, size_t *length);

/**
 * Makes a communicator of the ranks that are left, in their order in `comm`, which may be sound or
 * failed. Inside a group it acts as anycclCommSplit does, except that a shrink that has succeeded
 * gives its communicator even if the group fails. An abort does not end it.
 *
 * It leaves out the ranks that have died or given up `comm`, and those in any rank's list, which
 * need not call it and get an error if they do. An empty list may be NULL. Every other rank must
 * call it, and all get the same members even if more ranks die meanwhile. It fails unless most of
 * the ranks that are not known to be gone answer, or half of them with the lowest.
 *
 * The new communicator is independent of `comm`, from which it takes whatever `config` leaves
 * unset.
 */
anycclResult_t anycclCommShrink(anycclComm_t comm, const int *excludeRanksList,
                                int excludeRanksCount, anycclComm_t *newcomm,
                                const anycclConfig_t *config, int shrinkFlags);

/**
 * Gives each rank's number in the communicator that `comm` was shrunk or split from. With no
 * parent, each has its own. `ranks` has room for anycclCommCount of them.
 */
anycclResult_t anycclCommParentRanks(anycclComm_t comm, int *ranks);

/* ---- Collectives, sends and receives ----------------------------------------------------------
 *
 * With a NULL stream a call blocks until it is done, after the device's default stream. With a
 * stream it returns at once, and its buffers are in use until the stream has passed it.
 *
 * Counts are in elements. Buffers are device or ordinary host memory. One that has no elements, or
 * that only the root uses, may be NULL. Buffers overlap only as stated under "In place".
 */

/**
 * Combines every rank's `count` elements, and gives all ranks the same bits.
 * In place: sendbuff == recvbuff.
 */
anycclResult_t anycclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                               anycclDataType_t datatype, anycclRedOp_t op, anycclComm_t comm,
                               anycclStream_t stream);

/**
 * Combines every rank's `count` elements into the root's `recvbuff`.
 * In place: sendbuff == recvbuff.
 */
anycclResult_t anycclReduce(const void *sendbuff, void *recvbuff, size_t count,
                            anycclDataType_t datatype, anycclRedOp_t op, int root,
                            anycclComm_t comm, anycclStream_t stream);

/**
 * Copies `count` elements from the root's `sendbuff` to every rank's `recvbuff`.
 * In place: sendbuff == recvbuff.
 */
anycclResult_t anycclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                               anycclDataType_t datatype, int root, anycclComm_t comm,
                               anycclStream_t stream);

/**
 * Gives every rank all ranks' `sendcount` elements, in rank order.
 * In place: sendbuff == recvbuff + rank * sendcount.
 */
anycclResult_t anycclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                               anycclDataType_t datatype, anycclComm_t comm, anycclStream_t stream);

/**
 * Combines every rank's `nranks * recvcount` elements, and gives rank `i` part `i` of the result.
 * In place: recvbuff == sendbuff + rank * recvcount.
 */
anycclResult_t anycclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                                   anycclDataType_t datatype, anycclRedOp_t op, anycclComm_t comm,
                                   anycclStream_t stream);

/**
 * Gives the root all ranks' `count` elements, in rank order.
 * In place: sendbuff == recvbuff + root * count.
 */
anycclResult_t anycclGather(const void *sendbuff, void *recvbuff, size_t count,
                            anycclDataType_t datatype, int root, anycclComm_t comm,
                            anycclStream_t stream);

/**
 * Gives rank `i` part `i` of the root's `nranks * count` elements.
 * In place: recvbuff == sendbuff + root * count.
 */
anycclResult_t anycclScatter(const void *sendbuff, void *recvbuff, size_t count,
                             anycclDataType_t datatype, int root, anycclComm_t comm,
                             anycclStream_t stream);

/**
 * Sends part `i` of `sendbuff` to rank `i`, and receives part `i` of `recvbuff` from it. A part
 * has `count` elements. In place: sendbuff == recvbuff.
 */
anycclResult_t anycclAlltoAll(const void *sendbuff, void *recvbuff, size_t count,
                              anycclDataType_t datatype, anycclComm_t comm, anycclStream_t stream);

/** Ends only when every rank has reached it. */
anycclResult_t anycclBarrier(anycclComm_t comm, anycclStream_t stream);

/**
 * Sends to `peer`, whose anycclRecv has the same count and type. It may wait for that call, so
 * sends and receives that depend on each other, or are to this rank itself, go in one group.
 */
anycclResult_t anycclSend(const void *sendbuff, size_t count, anycclDataType_t datatype, int peer,
                          anycclComm_t comm, anycclStream_t stream);

/** Receives from `peer`. One peer's messages arrive in the order they were sent. */
anycclResult_t anycclRecv(void *recvbuff, size_t count, anycclDataType_t datatype, int peer,
                          anycclComm_t comm, anycclStream_t stream);

/* ---- Uneven collectives -----------------------------------------------------------------------
 *
 * Rank i's part has counts[i] elements and starts at element displs[i]. NULL displacements put the
 * parts end to end, in rank order. The arrays may be reused as soon as the call returns. A call is
 * in place when this rank's own part is at the same address in both buffers.
 */

/** As anycclAllGather. `sendcount` equals `recvcounts[rank]`. */
anycclResult_t anycclAllGatherv(const void *sendbuff, size_t sendcount, void *recvbuff,
                                const size_t *recvcounts, const size_t *rdispls,
                                anycclDataType_t datatype, anycclComm_t comm,
                                anycclStream_t stream);

/** As anycclReduceScatter. `recvcount` equals `sendcounts[rank]`. */
anycclResult_t anycclReduceScatterv(const void *sendbuff, const size_t *sendcounts,
                                    const size_t *sdispls, void *recvbuff, size_t recvcount,
                                    anycclDataType_t datatype, anycclRedOp_t op, anycclComm_t comm,
                                    anycclStream_t stream);

/** As anycclGather. Only the root reads the arrays. */
anycclResult_t anycclGatherv(const void *sendbuff, size_t sendcount, void *recvbuff,
                             const size_t *recvcounts, const size_t *rdispls,
                             anycclDataType_t datatype, int root, anycclComm_t comm,
                             anycclStream_t stream);

/** As anycclScatter. Only the root reads the arrays. */
anycclResult_t anycclScatterv(const void *sendbuff, const size_t *sendcounts, const size_t *sdispls,
                              void *recvbuff, size_t recvcount, anycclDataType_t datatype, int root,
                              anycclComm_t comm, anycclStream_t stream);

/** As anycclAlltoAll. `sendcounts[j]` on rank `i` equals `recvcounts[i]` on rank `j`. */
anycclResult_t anycclAlltoAllv(const void *sendbuff, const size_t *sendcounts,
                               const size_t *sdispls, void *recvbuff, const size_t *recvcounts,
                               const size_t *rdispls, anycclDataType_t datatype, anycclComm_t comm,
                               anycclStream_t stream);

/* ---- Groups -----------------------------------------------------------------------------------
 *
 * Inside a group, collectives, sends, receives, joins, splits and shrinks are checked and listed,
 * and never block. They then progress together, so one thread may drive several ranks.
 */

/** Opens a group on this thread. Groups nest, and only the outermost end does anything. */
anycclResult_t anycclGroupStart(void);

/**
 * Makes the group's calls: splits and shrinks first, then the rest together. It blocks until they
 * are done if any has a NULL stream, and until new communicators are ready.
 *
 * If a call was refused, it makes none of them and returns that call's error. Whatever it returns,
 * the group is closed.
 */
anycclResult_t anycclGroupEnd(void);

/**
 * Takes the place of anycclGroupEnd, and makes none of the group's calls. A group around this one
 * is cancelled too: its end returns anycclInvalidUsage.
 */
anycclResult_t anycclGroupCancel(void);

/**
 * Takes the place of anycclGroupEnd, and makes none of the group's calls. It gives the time that they
 * would take one after another by the cost model, whose speeds are assumed and not measured. With
 * several ranks that is the slowest one's. An inner group is only closed, and gives 0.
 */
anycclResult_t anycclGroupEstimateEnd(double *seconds);

/* ---- Created operators ---------------------------------------------------------------------- */

/**
 * Creates an operator that multiplies this rank's input by `*scalar` and then sums. It serves
 * calls on `comm` with `datatype`. Each rank may have its own scalar.
 */
anycclResult_t anycclRedOpCreatePreMulSum(anycclRedOp_t *op, const void *scalar,
                                          anycclDataType_t datatype,
                                          anycclScalarResidence_t residence, anycclComm_t comm);

/** Destroys a created operator. Calls that were given it may still be in a group or on a stream. */
anycclResult_t anycclRedOpDestroy(anycclRedOp_t op, anycclComm_t comm);

/* ---- Memory -----------------------------------------------------------------------------------
 *
 * These calls are local. `comm` only names a device, and NULL names the default one.
 */

/** Allocates device memory with any contents, aligned to 256 bytes. It may outlive `comm`. */
anycclResult_t anycclMemAlloc(void **ptr, size_t bytes, anycclComm_t comm);

/** As anycclMemAlloc, on the device that `config` chooses. */
anycclResult_t anycclMemAllocConfig(void **ptr, size_t bytes, const anycclConfig_t *config);

/**
 * Frees what anycclMemAlloc gave, at once: first synchronise any stream whose work uses it. A NULL
 * `ptr` is ignored. The allocation knows its device, so `comm` may be any communicator or NULL.
 */
anycclResult_t anycclMemFree(void *ptr, anycclComm_t comm);

/**
 * Copies between any two of host and device memory. The ranges are the same or apart. With a NULL
 * stream it blocks. A group does not defer it.
 */
anycclResult_t anycclMemcpy(void *dst, const void *src, size_t bytes, anycclComm_t comm,
                            anycclStream_t stream);

/**
 * Makes each element of `inoutbuff` the result of `op` on it and on that of `inbuff`. No other
 * rank takes part, so `op` is no average and no created operator. The ranges are apart, and the
 * stream's device reaches both. `stream` is not NULL. A group queues it behind its other calls.
 */
anycclResult_t anycclReduceLocal(const void *inbuff, void *inoutbuff, size_t count,
                                 anycclDataType_t datatype, anycclRedOp_t op,
                                 anycclStream_t stream);

/* ---- Registered buffers --------------------------------------------------------------------- */

/**
 * Lets GPU peers read large messages straight from a buffer, where they can map it. That changes no
 * result. The call is local, and the peers need not register theirs. The handle is `buff` itself, or
 * NULL for no bytes. Memory from anycclMemAlloc is freed only once it has been deregistered. Do not free
 * or remap any other before then, or while a graph has a call that was captured meanwhile.
 */
anycclResult_t anycclCommRegister(anycclComm_t comm, void *buff, size_t bytes, void **handle);

/**
 * Ends one registration, without waiting for calls or peers. A NULL handle is ignored. Destroying a
 * communicator ends all of its registrations.
 */
anycclResult_t anycclCommDeregister(anycclComm_t comm, void *handle);

/* ---- Windows ----------------------------------------------------------------------------------
 *
 * With a NULL stream a call blocks until it is done, after the device's default stream. With a
 * stream, which is on the window's device, it returns at once. anyccl_device.h serves kernels.
 */

/**
 * Creates a window of `bytes` zeros in the rank's device memory. It is a blocking collective. If
 * the sizes differ, every rank gets anycclMismatch, and the communicator stays usable.
 */
anycclResult_t anycclWindowCreate(anycclWindow_t *win, size_t bytes, anycclComm_t comm);

/**
 * As anycclWindowCreate, of any range within an allocation from anycclMemAlloc. It keeps its
 * contents, and anycclMemFree takes effect only once the window has been destroyed.
 */
anycclResult_t anycclWindowRegister(anycclWindow_t *win, void *ptr, size_t bytes,
                                    anycclComm_t comm);

/**
 * Gives up this rank's share, without waiting for its peers, whose later puts and gets are refused.
 * Its calls on streams still run. Destroy every window before the rank leaves, or the waits of
 * others take it for lost.
 */
anycclResult_t anycclWindowDestroy(anycclWindow_t win);

/**
 * Gives this device's address for a peer's memory, valid until this rank destroys the window, or
 * anycclUnsupported if the device cannot reach it. A rank always gets its own.
 */
anycclResult_t anycclWindowPeerPointer(anycclWindow_t win, int peer, void **ptr);

/**
 * Gives the device's address of an anycclDeviceWindow, to pass to a kernel that includes
 * anyccl_device.h. It is valid until this rank destroys the window.
 */
anycclResult_t anycclWindowDescriptor(anycclWindow_t win, void **descriptor);

/** Copies host or device memory into a peer's window. It has ended when the bytes are there. */
anycclResult_t anycclPut(const void *src, size_t bytes, int peer, anycclWindow_t win, size_t offset,
                         anycclStream_t stream);

/** anycclPut and then anycclSignal, in one call. */
anycclResult_t anycclPutSignal(const void *src, size_t bytes, int peer, anycclWindow_t win,
                               size_t offset, int slot, anycclStream_t stream);

/** Copies from a peer's window into host or device memory. */
anycclResult_t anycclGet(void *dst, size_t bytes, int peer, anycclWindow_t win, size_t offset,
                         anycclStream_t stream);

/** Adds 1 to a peer's slot. Whoever sees that also sees this rank's earlier puts and stores. */
anycclResult_t anycclSignal(int peer, anycclWindow_t win, int slot, anycclStream_t stream);

/** Waits until this rank's slot has had `at_least` signals, from all ranks and since the start. */
anycclResult_t anycclWaitSignal(anycclWindow_t win, int slot, uint64_t at_least,
                                anycclStream_t stream);

/** Gives the number of signals that this rank's slot has had, without waiting. */
anycclResult_t anycclSignalCount(anycclWindow_t win, int slot, uint64_t *count);

/** Waits for every rank, and sees all that they put or stored before. A rank runs one at a time. */
anycclResult_t anycclWindowBarrier(anycclWindow_t win, anycclStream_t stream);

/* ---- Streams and events -----------------------------------------------------------------------
 *
 * These calls are local. `comm` only names a device, and NULL names the default one.
 */

/**
 * Has the xpu backend work in the program's Level Zero context, and makes `device` the one that this
 * thread's later communicators take. Call it before anyccl opens an Intel GPU. The context must outlive
 * every communicator and stream. For SYCL, anyccl_sycl.hpp makes this call.
 */
anycclResult_t anycclXpuSetDevice(void *driver, void *context, void *device);

/** Creates a stream. It serves any communicator on its device, and may outlive `comm`. */
anycclResult_t anycclStreamCreate(anycclStream_t *stream, anycclComm_t comm);

/**
 * Wraps one of the vendor's streams, which must outlive the result and is not destroyed with it.
 * On the host backend, `native` comes from anycclStreamGetNative.
 */
anycclResult_t anycclStreamWrapNative(anycclStream_t *stream, void *native, anycclComm_t comm);

/** Gives the backend's own name for the stream. */
anycclResult_t anycclStreamGetNative(anycclStream_t stream, void **native);

/**
 * Waits for the work that is on the stream now. If a call on it has failed since this or
 * anycclStreamQuery last said so, returns the first such error.
 */
anycclResult_t anycclStreamSynchronize(anycclStream_t stream);

/** As anycclStreamSynchronize, but returns anycclInProgress where that would wait. */
anycclResult_t anycclStreamQuery(anycclStream_t stream);

/** Holds later work on the stream until the work that `event` stands for now has run. */
anycclResult_t anycclStreamWaitEvent(anycclStream_t stream, anycclEvent_t event);

/** Gives up the stream, without waiting. Calls that are on it, or listed in a group, still run. */
anycclResult_t anycclStreamDestroy(anycclStream_t stream);

/** Creates an event. It counts as complete until it is recorded. */
anycclResult_t anycclEventCreate(anycclEvent_t *event, anycclComm_t comm);

/**
 * Makes the event stand for the work that is on `stream` now. An open group's calls are not yet.
 */
anycclResult_t anycclEventRecord(anycclEvent_t event, anycclStream_t stream);

/**
 * Waits until the work that the event stands for has ended, well or badly. If a call in that has
 * failed, and the program has yet to be told, it returns that error.
 */
anycclResult_t anycclEventSynchronize(anycclEvent_t event);

/** As anycclEventSynchronize, but returns anycclInProgress where that would wait. */
anycclResult_t anycclEventQuery(anycclEvent_t event);

/** Gives up the event. Streams that already wait for it still do. */
anycclResult_t anycclEventDestroy(anycclEvent_t event);

#ifdef __cplusplus
}
#endif

#endif /* ANYCCL_H */
