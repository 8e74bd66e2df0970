/* The ways to create a communicator, and configs. */

#define _POSIX_C_SOURCE 200809L

#include <arpa/inet.h>
#include <math.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "harness.h"

static const anycclConfig_t unset = ANYCCL_CONFIG_INITIALIZER;

static void by_id(void) {
  anycclComm_t comms[RANKS];
  anycclUniqueId id, blank = {{0}};
  OK(anycclGetUniqueId(&id));
  REFUSED(anycclCommInitRank(comms, RANKS, id, RANKS), "rank 3 is out of range");
  REFUSED(anycclCommInitRank(comms, RANKS, id, -1), "rank -1 is negative");
  REFUSED(anycclCommInitRank(comms, 0, id, 0), "the number of ranks is 0");
  REFUSED(anycclCommInitRank(comms, 1, blank, 0), "id");
  OK(anycclGroupStart());
  for (int r = 0; r < RANKS; r++) OK(anycclCommInitRank(&comms[r], RANKS, id, r));
  OK(anycclGroupEnd());
  use_and_destroy(comms, RANKS);

  OK(anycclGetUniqueId(&id));
  OK(anycclGroupStart());
  OK(anycclCommInitRank(&comms[0], 2, id, 0));
  REFUSED(anycclCommInitRank(&comms[1], 2, id, 2), "rank 2 is out of range");
  REFUSED(anycclGroupEnd(), "rank 2 is out of range");
  CHECK(!comms[0] && !comms[1]);
}

static void by_url(const char *url) {
  anycclComm_t comms[RANKS];
  anycclConfig_t config = unset;
  config.secret = "open sesame";
  OK(anycclGroupStart());
  for (int r = RANKS; r-- > 0;) OK(anycclCommInitRankUrl(&comms[r], RANKS, url, r, &config));
  OK(anycclGroupEnd());
  use_and_destroy(comms, RANKS);
}

static int free_port(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  int probe = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(bind(probe, (struct sockaddr *)&address, size) == 0);
  CHECK(getsockname(probe, (struct sockaddr *)&address, &size) == 0);
  CHECK(close(probe) == 0);
  return ntohs(address.sin_port);
}

static void by_urls(void) {
  char folder[] = "/tmp/anyccl-test-XXXXXX", url[64];
  anycclComm_t comm;
  CHECK(mkdtemp(folder));
  snprintf(url, sizeof url, "file://%s/meet", folder);
  by_url(url);
  CHECK(rmdir(folder) == 0);
  snprintf(url, sizeof url, "tcp://127.0.0.1:%d", free_port());
  by_url(url);
  REFUSED(anycclCommInitRankUrl(&comm, 1, "nowhere", 0, NULL), "expected tcp://host:port");
  REFUSED(anycclCommInitRankUrl(&comm, 1, NULL, 0, NULL), "url is null");
  REFUSED(anycclCommInitRankUrl(&comm, 1, "file://\xff", 0, NULL), "not valid UTF-8");
}

struct table {
  pthread_mutex_t lock;
  size_t used;
  struct entry {
    char key[128], value[ANYCCL_STORE_VALUE_BYTES];
    size_t bytes;
  } entries[16];
};

static anycclResult_t table_set(void *context, const char *key, const void *value, size_t bytes) {
  struct table *table = context;
  pthread_mutex_lock(&table->lock);
  CHECK(table->used < LENGTH(table->entries));
  struct entry *entry = &table->entries[table->used++];
  CHECK(strstr(key, "job-7") && strlen(key) < sizeof entry->key && bytes <= sizeof entry->value);
  strcpy(entry->key, key);
  memcpy(entry->value, value, entry->bytes = bytes);
  pthread_mutex_unlock(&table->lock);
  return anycclSuccess;
}

static anycclResult_t table_get(void *context, const char *key, void *value, size_t capacity,
                                size_t *bytes) {
  struct table *table = context;
  anycclResult_t result = anycclInProgress;
  pthread_mutex_lock(&table->lock);
  for (struct entry *entry = table->entries; entry < table->entries + table->used; entry++) {
    if (strcmp(entry->key, key) != 0) continue;
    CHECK(entry->bytes <= capacity);
    memcpy(value, entry->value, *bytes = entry->bytes);
    result = anycclSuccess;
  }
  pthread_mutex_unlock(&table->lock);
  return result;
}

static anycclResult_t broken_set(void *context, const char *key, const void *value, size_t bytes) {
  (void)context, (void)key, (void)value, (void)bytes;
  return anycclUnsupported;
}

static anycclResult_t oversized_get(void *context, const char *key, void *value, size_t capacity,
                                    size_t *bytes) {
  (void)context, (void)key, (void)value;
  *bytes = capacity + 1;
  return anycclSuccess;
}

static void by_store(void) {
  anycclComm_t comms[RANKS];
  struct table *table = calloc(1, sizeof *table);
  CHECK(table && pthread_mutex_init(&table->lock, NULL) == 0);
  anycclStore_t store = {sizeof store, table, table_set, table_get};
  OK(anycclGroupStart());
  for (int r = RANKS; r-- > 0;) {
    OK(anycclCommInitRankStore(&comms[r], RANKS, &store, "job-7", r, NULL));
  }
  OK(anycclGroupEnd());
  CHECK(table->used > 0);
  free(table);
  use_and_destroy(comms, RANKS);

  store = (anycclStore_t){sizeof store, NULL, broken_set, oversized_get};
  FAILS(anycclCommInitRankStore(comms, 2, &store, "k", 0, NULL), anycclSystemError, "returned 11");
  FAILS(anycclCommInitRankStore(comms, 2, &store, "k", 1, NULL), anycclSystemError, "257 bytes");
  REFUSED(anycclCommInitRankStore(comms, 2, &store, NULL, 0, NULL), "key is null");
  REFUSED(anycclCommInitRankStore(comms, 2, NULL, "k", 0, NULL), "store is null");
  store.size--;
  REFUSED(anycclCommInitRankStore(comms, 2, &store, "k", 0, NULL), "the store's size");
  store.size++;
  store.get = NULL;
  REFUSED(anycclCommInitRankStore(comms, 2, &store, "k", 0, NULL), "callback");
}

static void all_at_once(void) {
  anycclComm_t comms[RANKS];
  OK(anycclCommInitAll(comms, RANKS, (int[]){0, 0, 0}));
  use_and_destroy(comms, RANKS);
  REFUSED(anycclCommInitAll(comms, 2, (int[]){0, 9}), "no device 9");
  CHECK(!comms[0] && !comms[1]);
  REFUSED(anycclCommInitAll(comms, 2, (int[]){0, -1}), "device -1");
  REFUSED(anycclCommInitAll(comms, 0, NULL), "ndev is 0");
  REFUSED(anycclCommInitAll(comms, INT_MAX, NULL), "ndev is 2147483647");
}

static void every_setting(void) {
  anycclComm_t comms[RANKS];
  anycclConfig_t config = unset;
  config.backend = " HOST ";
  config.device = 0;
  config.deterministic = 1;
  config.timeoutSeconds = INFINITY;
  config.transport = "tcp";
  config.interfaces = "lo";
  config.hostId = "here";
  config.secret = "";
  config.algorithm = "auto";
  OK(anycclCommInitAllConfig(comms, RANKS, NULL, &config));
  use_and_destroy(comms, RANKS);
}

/* Two ranks, of which only the second has the config. */
static anycclResult_t join_unequal(const anycclConfig_t *config) {
  anycclComm_t comms[2];
  anycclUniqueId id;
  OK(anycclGetUniqueIdConfig(&id, &unset));
  OK(anycclGroupStart());
  OK(anycclCommInitRankConfig(&comms[0], 2, id, 0, NULL));
  anycclResult_t early = anycclCommInitRankConfig(&comms[1], 2, id, 1, config);
  anycclResult_t result = anycclGroupEnd();
  CHECK(early == anycclSuccess || early == result);
  CHECK(!comms[0] && !comms[1]);
  return result;
}

#define WITH(field, value) (config = unset, config.field = (value), &config)

static void settings_reach_the_library(void) {
  anycclConfig_t config;
  anycclComm_t comm;
  anycclUniqueId id;
  FAILS(join_unequal(WITH(deterministic, 1)), anycclMismatch, "ANYCCL_DETERMINISTIC");
  FAILS(join_unequal(WITH(compress, "fp8")), anycclMismatch, "ANYCCL_COMPRESS");
  FAILS(join_unequal(WITH(algorithm, "ring")), anycclMismatch, "ANYCCL_ALGO");
  FAILS(join_unequal(WITH(transport, "tcp")), anycclMismatch, "ANYCCL_TRANSPORT");
  REFUSED(anycclGetUniqueIdConfig(&id, WITH(interfaces, "absent0")), "absent0");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(backend, "abacus")), "unknown backend");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(backend, "/No such ")), "at /No such ");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(pluginPath, "lib")), "is relative");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(device, 5)), "no device 5");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(device, -1)), "config.device -1");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(transport, "pigeon")), "auto, shm, tcp");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(algorithmPath, "/dev/null")), "MSCCL file");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(tuning, "/dev/null")), "anyccl tune");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(trace, "/dev/null")), "cannot create");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(algorithm, "star")), "ring");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(deterministic, 2)), "expected 0 or 1");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(compress, "zip")), "off, fp8, int8");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(singleCopy, 2)), "config.singleCopy is 2");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(releaseOnFailure, 2)), "releaseOnFailure is 2");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(rdma, 2)), "rdma is 2");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(encrypt, "aes")), "one of auto, 1, 0");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(peerAccess, 2)), "peerAccess is 2");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(vendorLibrary, "on")), "off, auto or a path");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(timeoutSeconds, -1)), "above zero");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(timeoutSeconds, NAN)), "above zero");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(sliceBytes, 1000)), "a power of two");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(hostId, "\xff")), "config.hostId");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(magic, 0)), "ANYCCL_CONFIG_INITIALIZER");
  REFUSED(anycclCommInitFromEnvConfig(&comm, WITH(size, 16)), "ANYCCL_CONFIG_INITIALIZER");

  OK(anycclGetUniqueId(&id));
  FAILS(anycclCommInitRankConfig(&comm, 2, id, 0, WITH(timeoutSeconds, 0.2)), anycclTimeout, "");
}

/* Two ranks that meet by address, each with its own config. The group's end has any failure. */
static anycclResult_t join_pair(anycclConfig_t first, anycclConfig_t second) {
  anycclComm_t comms[2];
  char url[64];
  snprintf(url, sizeof url, "tcp://127.0.0.1:%d", free_port());
  OK(anycclGroupStart());
  anycclCommInitRankUrl(&comms[0], 2, url, 0, &first);
  anycclCommInitRankUrl(&comms[1], 2, url, 1, &second);
  anycclResult_t result = anycclGroupEnd();
  if (result == anycclSuccess) use_and_destroy(comms, 2);
  return result;
}

static void only_the_same_secret_joins(void) {
  anycclConfig_t first = unset, second = unset;
  first.secret = "open sesame";
  second.secret = "close sesame";
  REFUSED(join_pair(first, second), "different secret");
  second.secret = "open sesame ";
  REFUSED(join_pair(first, second), "different secret");
  second.secret = "open sesame";
  OK(join_pair(first, second));
}

static void host_ids_part_the_ranks(void) {
  anycclConfig_t first = unset, second = unset;
  first.secret = second.secret = "open sesame";
  first.transport = second.transport = "shm";
  first.hostId = second.hostId = "east";
  OK(join_pair(first, second));
  second.hostId = "west";
  REFUSED(join_pair(first, second), "rank 1 is not on the same host");
  first.transport = second.transport = "auto";
  OK(join_pair(first, second));
}

struct peer {
  pthread_t thread;
  char url[64];
  anycclResult_t result;
  char message[256];
};

static void *join_as_rank_0(void *argument) {
  struct peer *peer = argument;
  anycclConfig_t config;
  anycclComm_t comm;
  peer->result = anycclCommInitRankUrl(&comm, 2, peer->url, 0, WITH(secret, "open sesame"));
  snprintf(peer->message, sizeof peer->message, "%s", anycclGetLastError(NULL));
  return NULL;
}

static void start_peer(struct peer *peer) {
  snprintf(peer->url, sizeof peer->url, "tcp://127.0.0.1:%d", free_port());
  CHECK(pthread_create(&peer->thread, NULL, join_as_rank_0, peer) == 0);
}

static void check_told(struct peer *peer, const char *words) {
  CHECK(pthread_join(peer->thread, NULL) == 0);
  CHECK(peer->result == anycclRemoteError);
  CHECK(strstr(peer->message, "rank 1 failed during start-up") && strstr(peer->message, words));
}

static void a_rank_that_cannot_start_tells_its_peer(void) {
  anycclConfig_t good = unset, no_device, misspelt;
  anycclComm_t comm;
  struct peer peer;
  good.secret = "open sesame";
  no_device = misspelt = good;
  no_device.device = 5;
  misspelt.transport = "pigeon";

  start_peer(&peer);
  REFUSED(anycclCommInitRankUrl(&comm, 2, peer.url, 1, &misspelt), "pigeon");
  check_told(&peer, "pigeon");

  start_peer(&peer);
  OK(anycclGroupStart());
  anycclCommInitRankUrl(&comm, 2, peer.url, 1, &no_device);
  REFUSED(anycclGroupEnd(), "no device 5");
  check_told(&peer, "no device 5");
}

static void a_refused_group_tells_the_peers_of_its_joins(void) {
  anycclComm_t comm;
  anycclUniqueId id;
  OK(anycclGetUniqueId(&id));
  OK(anycclGroupStart());
  OK(anycclCommInitRank(&comm, 2, id, 1));
  REFUSED(anycclCommInitRankUrl(&comm, 2, "nowhere", 0, NULL), "nowhere");
  REFUSED(anycclGroupEnd(), "nowhere");
  FAILS(anycclCommInitRank(&comm, 2, id, 0), anycclRemoteError, "rank 1 failed during start-up");
}

static void a_config_from_a_later_release_is_accepted(void) {
  struct {
    anycclConfig_t known;
    int added[4];
  } later = {ANYCCL_CONFIG_INITIALIZER, {INT_MIN, 0, 0, 0}};
  anycclComm_t comm;
  later.known.size = sizeof later;
  OK(anycclCommInitFromEnvConfig(&comm, &later.known));
  use_and_destroy(&comm, 1);
}

static void a_config_shorter_than_any_release_is_refused(void) {
  anycclConfig_t cut = ANYCCL_CONFIG_INITIALIZER;
  anycclComm_t comm;
  cut.size = offsetof(anycclConfig_t, tuning);
  REFUSED(anycclCommInitFromEnvConfig(&comm, &cut), "ANYCCL_CONFIG_INITIALIZER");
}

void test_joining(void) {
  by_id();
  by_urls();
  by_store();
  all_at_once();
  every_setting();
  settings_reach_the_library();
  only_the_same_secret_joins();
  host_ids_part_the_ranks();
  a_rank_that_cannot_start_tells_its_peer();
  a_refused_group_tells_the_peers_of_its_joins();
  a_config_from_a_later_release_is_accepted();
  a_config_shorter_than_any_release_is_refused();
}
