// A libfabric.so.1 for tests, which makes a software provider as demanding as hardware may be, and
// aborts on a broken rule. It calls itself verbs, so that `auto` takes it.
//
// It wants contexts, and registered memory that is resident, bound to the endpoint and enabled. It
// has no wait object, refuses operations until the queue has been read, sends late and out of order,
// completes out of order, lets only one thread in, and takes no message whose receive is not yet
// posted. REAL is the path of the real library, LEDGER that of a file in which all processes count
// their posted receives, and the variable STRICT_INTERFACE names the interface that passes for a card.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define DISGUISE "verbs;"
#define MR_MODES (FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT)
#define SCRIBBLE 0xa5
#define HELD 16
#define LEDGER_BITS 22
#define REQUIRE(rule) ((rule) ? (void)0 : broken(#rule))
#define REAL_FUNCTION(name) ((__typeof__(name) *)dlsym(dlopen(REAL, RTLD_NOW), #name))
// An object's table is a member of the state.
#define STATE(table, member) container_of((table), struct state, member.ours)
#define TABLE(type) struct { struct type ours, *real; }
#define TAKE_OVER(table, pointer) ((table).real = (pointer), (table).ours = *(pointer), (pointer) = &(table).ours)

struct send {
  const void *bytes;
  size_t len;
  fi_addr_t peer;
  uint64_t tag;
  void *context;
};

struct state {
  TABLE(fi_ops_fabric) fabric;
  TABLE(fi_ops_domain) domain;
  TABLE(fi_ops_mr) mr;
  TABLE(fi_ops_cq) cq;
  TABLE(fi_ops_tagged) tagged;
  TABLE(fi_ops) ep_fid;
  struct fid_ep *ep;
  struct fid_av *av;
  atomic_int *ledger;
  atomic_flag is_entered;
  bool is_full;
  unsigned seed, bound_regions, held_sends, held_completions;
  struct send sends[HELD];
  struct fi_cq_msg_entry completions[HELD];
};

struct region {
  struct fid_mr mr;
  struct state *state;
  const char *start, *end;
  uint64_t access;
  bool is_bound, is_enabled;
};

static void broken(const char *rule) {
  fprintf(stderr, "strict libfabric: broken rule: %s\n", rule);
  abort();
}

static void enter(struct state *state) { REQUIRE(!atomic_flag_test_and_set(&state->is_entered)); }

static ssize_t leave(struct state *state, ssize_t status) {
  atomic_flag_clear(&state->is_entered);
  return status;
}

static unsigned draw(struct state *state, unsigned limit) { return rand_r(&state->seed) % limit; }

static bool is_scribbled(const void *context) {
  struct fi_context2 scribbled;
  return !memcmp(context, memset(&scribbled, SCRIBBLE, sizeof scribbled), sizeof scribbled);
}

static atomic_int *open_ledger(void) {
  size_t bytes = sizeof(atomic_int) << LEDGER_BITS;
  int file = open(LEDGER, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  REQUIRE(file >= 0 && ftruncate(file, bytes) == 0);
  void *ledger = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  REQUIRE(ledger != MAP_FAILED && close(file) == 0);
  return ledger;
}

// How many receives for `tag` at `peer`, or else here, no send has claimed. Two that share a
// count can hide a fault, but cannot feign one.
static atomic_int *unclaimed(struct state *state, const fi_addr_t *peer, uint64_t tag) {
  struct sockaddr_in6 address;  // IPv4's port is in the same place.
  size_t len = sizeof address;
  REQUIRE((peer ? fi_av_lookup(state->av, *peer, &address, &len)
                : fi_getname(&state->ep->fid, &address, &len)) == 0);
  uint64_t hash = (tag << 16 | address.sin6_port) * 0x9e3779b97f4a7c15;
  return &state->ledger[hash >> (64 - LEDGER_BITS)];
}

// Checks an operation, and says whether there is room for it.
static bool admits(struct state *state, const char *bytes, size_t len, const struct region *region,
                   uint64_t access, uint64_t tag, void *context) {
  REQUIRE(context && !is_scribbled(context) && tag >> 48 == 0);
  if (len > 0) {
    REQUIRE(region && region->state == state && region->is_enabled && (region->access & access));
    REQUIRE(region->start <= bytes && bytes + len <= region->end);
  }
  state->is_full |= draw(state, 8) == 0;
  return !state->is_full;
}

static ssize_t tagged_send(struct fid_ep *ep, const void *bytes, size_t len, void *region, fi_addr_t peer,
                           uint64_t tag, void *context) {
  struct state *state = STATE(ep->tagged, tagged);
  enter(state);
  if (!admits(state, bytes, len, region, FI_SEND, tag, context) || state->held_sends == HELD)
    return leave(state, -FI_EAGAIN);
  REQUIRE(atomic_fetch_sub(unclaimed(state, &peer, tag), 1) > 0);
  memset(context, SCRIBBLE, sizeof(struct fi_context2));
  state->sends[state->held_sends++] = (struct send){bytes, len, peer, tag, context};
  return leave(state, 0);
}

static ssize_t tagged_recv(struct fid_ep *ep, void *bytes, size_t len, void *region, fi_addr_t peer,
                           uint64_t tag, uint64_t ignore, void *context) {
  struct state *state = STATE(ep->tagged, tagged);
  enter(state);
  if (!admits(state, bytes, len, region, FI_RECV, tag, context)) return leave(state, -FI_EAGAIN);
  ssize_t status = state->tagged.real->recv(ep, bytes, len, NULL, peer, tag, ignore, context);
  if (status) return leave(state, status);
  memset(context, SCRIBBLE, sizeof(struct fi_context2));
  atomic_fetch_add(unclaimed(state, NULL, tag), 1);
  return leave(state, 0);
}

static void give_back(void *context) {
  REQUIRE(is_scribbled(context));
  memset(context, 0, sizeof(struct fi_context2));
}

static ssize_t cq_read(struct fid_cq *cq, void *into, size_t count) {
  struct state *state = STATE(cq->ops, cq);
  enter(state);
  REQUIRE(count > 0);
  state->is_full = false;
  if (state->held_sends > 0) {
    struct send *it = &state->sends[draw(state, state->held_sends)];
    if (state->tagged.real->send(state->ep, it->bytes, it->len, NULL, it->peer, it->tag, it->context) == 0)
      *it = state->sends[--state->held_sends];
  }
  unsigned *held = &state->held_completions;
  ssize_t status = *held < HELD ? state->cq.real->read(cq, &state->completions[*held], HELD - *held) : 0;
  if (status > 0) *held += status;
  if (*held == 0) return leave(state, status);
  struct fi_cq_msg_entry *it = &state->completions[draw(state, *held)];
  give_back(it->op_context);
  // Only a receive has a length.
  if (!(it->flags & FI_RECV)) it->len = SIZE_MAX;
  memcpy(into, it, sizeof *it);
  *it = state->completions[--*held];
  return leave(state, 1);
}

static int region_close(struct fid *fid) {
  struct region *region = (struct region *)fid;
  region->state->bound_regions -= region->is_bound;
  free(region);
  return 0;
}

static int region_bind(struct fid *fid, struct fid *to, uint64_t flags) {
  struct region *region = (struct region *)fid;
  REQUIRE(to == &region->state->ep->fid && flags == 0 && !region->is_bound);
  region->is_bound = true;
  region->state->bound_regions++;
  return 0;
}

static int region_control(struct fid *fid, int command, void *argument) {
  struct region *region = (struct region *)fid;
  REQUIRE(command == FI_ENABLE && !argument && region->is_bound);
  region->is_enabled = true;
  return 0;
}

static int mr_reg(struct fid *domain, const void *start, size_t len, uint64_t access, uint64_t offset,
                  uint64_t key, uint64_t flags, struct fid_mr **mr, void *context) {
  static struct fi_ops ops = {
      .size = sizeof ops, .close = region_close, .bind = region_bind, .control = region_control};
  unsigned char is_resident = 0;
  size_t page = getpagesize();
  REQUIRE(offset == 0 && flags == 0 && mincore((char *)start + len - page, page, &is_resident) == 0);
  REQUIRE(is_resident & 1);
  struct region *region = malloc(sizeof *region);
  *region = (struct region){.mr = {{FI_CLASS_MR, context, &ops}, region, ~key},
                            .state = STATE(((struct fid_domain *)domain)->mr, mr),
                            .start = start, .end = (const char *)start + len, .access = access};
  *mr = &region->mr;
  return 0;
}

static int ep_close(struct fid *fid) {
  struct state *state = STATE(fid->ops, ep_fid);
  enter(state);
  return leave(state, state->bound_regions > 0 ? -FI_EBUSY : state->ep_fid.real->close(fid));
}

// The real library must see what it offered.
static struct fi_info *undisguised(const struct fi_info *info) {
  struct fi_info *copy = fi_dupinfo(info);
  char *name = copy->fabric_attr->prov_name;
  memmove(name, name + strlen(DISGUISE), strlen(name) - strlen(DISGUISE) + 1);
  copy->mode = copy->domain_attr->mr_mode = 0;
  return copy;
}

static int endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
  struct state *state = STATE(domain->ops, domain);
  int status = state->domain.real->endpoint(domain, undisguised(info), ep, context);
  if (status) return status;
  state->ep = *ep;
  TAKE_OVER(state->tagged, (*ep)->tagged)->send = tagged_send;
  state->tagged.ours.recv = tagged_recv;
  TAKE_OVER(state->ep_fid, (*ep)->fid.ops)->close = ep_close;
  return 0;
}

static int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context) {
  struct state *state = STATE(domain->ops, domain);
  REQUIRE(attr->format == FI_CQ_FORMAT_MSG);
  int status = attr->wait_obj == FI_WAIT_NONE ? state->domain.real->cq_open(domain, attr, cq, context) : -FI_ENOSYS;
  if (status == 0) TAKE_OVER(state->cq, (*cq)->ops)->read = cq_read;
  return status;
}

static int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av, void *context) {
  struct state *state = STATE(domain->ops, domain);
  int status = state->domain.real->av_open(domain, attr, av, context);
  if (status == 0) state->av = *av;
  return status;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
  struct state *state = STATE(fabric->ops, fabric);
  int status = state->fabric.real->domain(fabric, undisguised(info), domain, context);
  if (status) return status;
  TAKE_OVER(state->domain, (*domain)->ops)->endpoint = endpoint;
  state->domain.ours.cq_open = cq_open;
  state->domain.ours.av_open = av_open;
  TAKE_OVER(state->mr, (*domain)->mr)->reg = mr_reg;
  return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
  struct fi_fabric_attr real = *attr;
  real.prov_name += strlen(DISGUISE);
  int status = REAL_FUNCTION(fi_fabric)(&real, fabric, context);
  if (status) return status;
  struct state *state = calloc(1, sizeof *state);
  state->ledger = open_ledger();
  TAKE_OVER(state->fabric, (*fabric)->ops)->domain = open_domain;
  return 0;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **list) {
  if (!hints || !(hints->mode & FI_CONTEXT2) || (hints->domain_attr->mr_mode & MR_MODES) != MR_MODES)
    return -FI_ENODATA;
  struct fi_info *plain = fi_dupinfo(hints);
  plain->mode = plain->domain_attr->mr_mode = 0;
  plain->domain_attr->name = strdup(getenv("STRICT_INTERFACE") ?: "lo");
  int status = REAL_FUNCTION(fi_getinfo)(version, node, service, flags, plain, list);
  fi_freeinfo(plain);
  for (struct fi_info *info = status ? NULL : *list; info; info = info->next) {
    char *name = info->fabric_attr->prov_name;
    REQUIRE(asprintf(&info->fabric_attr->prov_name, DISGUISE "%s", name) > 0);
    free(name);
    info->mode = FI_CONTEXT2;
    info->domain_attr->mr_mode = MR_MODES;
    info->ep_attr->mem_tag_format = (1ULL << 48) - 1;
  }
  return status;
}

uint32_t fi_version(void) { return REAL_FUNCTION(fi_version)(); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL_FUNCTION(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL_FUNCTION(fi_freeinfo)(info); }
const char *fi_strerror(int number) { return REAL_FUNCTION(fi_strerror)(number); }
