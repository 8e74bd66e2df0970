/* The variables that NCCL's users already set. anyccl's own come first. */

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "abi.h"

/* Null if it is unset or blank. */
static const char *variable(const char *name) {
  const char *value = getenv(name);
  return value && value[strspn(value, " \t")] ? value : NULL;
}

static const char *unless_set(const char *ours, const char *theirs) {
  return variable(ours) ? NULL : variable(theirs);
}

static bool is_on(const char *value) { return value && strtoll(value, NULL, 0) != 0; }

void follow_nccl_debug(void) {
  static const struct {
    const char *theirs, *ours;
  } levels[] = {{"VERSION", "warn"}, {"WARN", "warn"}, {"INFO", "info"}, {"TRACE", "debug"}};
  const char *wish = unless_set("ANYCCL_LOG", "NCCL_DEBUG");
  for (size_t nth = 0; wish && nth < sizeof levels / sizeof *levels; nth++) {
    if (strcasecmp(wish, levels[nth].theirs) != 0) continue;
    anycclSetLogLevel(levels[nth].ours);
    fprintf(stderr, "anyccl %d.%d.%d stands in for %s %d.%d.%d\n", ANYCCL_MAJOR, ANYCCL_MINOR, ANYCCL_PATCH,
            vendor.library, NCCL_VERSION_CODE / 10000, NCCL_VERSION_CODE / 100 % 100, NCCL_VERSION_CODE % 100);
  }
}

static void *open_driver(int flags) {
  void *driver = NULL;
  for (const char *const *file = vendor.drivers; *file && !driver; file++) driver = dlopen(*file, flags);
  return driver;
}

void *driver_function(const char *name) {
  void *driver = open_driver(RTLD_LAZY | RTLD_NOLOAD);
  if (!driver) return NULL;
  void *function = dlsym(driver, name);
  dlclose(driver);
  return function;
}

/* As for the vendors' runtimes, a thread that has chosen no device has the first. */
static int current_device(void) {
  int device, (*get_device)(int *);
  *(void **)&get_device = driver_function(vendor.get_device);
  return get_device && get_device(&device) == 0 ? device : 0;
}

/* Whether the process sees several devices, each of which can write into every other's memory. */
static bool all_devices_are_peers(void) {
  int count, can, (*init)(unsigned), (*get_count)(int *), (*can_access)(int *, int, int);
  /* The program may not have used the driver yet. It stays loaded, as the backend is about to need it. */
  if (!driver_function(vendor.init)) open_driver(RTLD_LAZY);
  *(void **)&init = driver_function(vendor.init);
  if (!init || init(0) != 0) return false;
  *(void **)&get_count = driver_function(vendor.get_device_count);
  *(void **)&can_access = driver_function(vendor.can_access_peer);
  if (!get_count || !can_access || get_count(&count) != 0 || count < 2) return false;
  for (int one = 0; one < count; one++) {
    for (int other = 0; other < count; other++) {
      if (one != other && (can_access(&can, one, other) != 0 || !can)) return false;
    }
  }
  return true;
}

/* NCCL keeps to peer access when it is told to share no host memory, and else takes to the network. */
static bool avoids_shared_memory(const anycclConfig_t *config) {
  bool is_asked = is_on(unless_set("ANYCCL_TRANSPORT", "NCCL_SHM_DISABLE"));
  return is_asked && (config->peerAccess == 0 || !all_devices_are_peers());
}

/* NCCL_SOCKET_IFNAME in anyccl's words, or empty. It has no say in the choice of RDMA cards. */
static char socket_interfaces[4096];

static void read_once(void) {
  follow_nccl_debug();
  const char *names = variable("NCCL_SOCKET_IFNAME");
  if (names) snprintf(socket_interfaces, sizeof socket_interfaces, "tcp:%s", names);
}

anycclConfig_t on_backend(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_once);
  anycclConfig_t config = ANYCCL_CONFIG_INITIALIZER;
  config.backend = vendor.backend;
  if (*socket_interfaces && !variable("ANYCCL_IFNAME")) config.interfaces = socket_interfaces;
  if (is_on(unless_set("ANYCCL_RDMA", "NCCL_IB_DISABLE"))) config.rdma = 0;
  if (is_on(unless_set("ANYCCL_PEER_ACCESS", "NCCL_P2P_DISABLE"))) config.peerAccess = 0;
  return config;
}

anycclConfig_t on_current_device(void) {
  anycclConfig_t config = on_backend();
  config.device = current_device();
  return config;
}

anycclConfig_t for_rank(int rank, HostLabel *label) {
  anycclConfig_t config = on_current_device();
  /* A rank that is a host to itself still has RDMA, and its peers need not have the same setting. */
  if (avoids_shared_memory(&config) && !variable("ANYCCL_HOST_ID")) {
    snprintf(label->text, sizeof label->text, "rank %d of process %ld", rank, (long)getpid());
    config.hostId = label->text;
  }
  return config;
}

anycclConfig_t for_all_ranks(void) {
  anycclConfig_t config = on_backend();
  if (avoids_shared_memory(&config)) config.transport = "tcp";
  return config;
}
