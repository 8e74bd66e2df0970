// A libfabric.so.1 for tests, which makes a software provider as demanding as hardware may be, and
// aborts on a broken rule. It passes for the provider that STRICT_PROVIDER names in rules.h.
//
// It wants contexts, and registered memory that is resident. It has no wait object, refuses operations
// until the queue has been read, sends late and out of order, completes out of order, lets only one
// thread in, and takes no message whose receive is not yet posted, nor a receive that is open to any
// sender. REAL is the path of the real library, and LEDGER that of a file in which all processes count
// their posted receives. docs/internals/testing.md lists the faults that STRICT_FAULT can name.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <net/if.h>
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
#include <sys/resource.h>
#include <unistd.h>

#include "rules.h"
#include "cards.h"

#define SCRIBBLE 0xa5
#define HELD 16
#define LEDGER_BITS 22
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
  struct region *region;
};

struct state {
  TABLE(fi_ops_fabric) fabric;
  TABLE(fi_ops_domain) domain;
  TABLE(fi_ops_mr) mr;
  TABLE(fi_ops_cq) cq;
  TABLE(fi_ops_tagged) tagged;
  TABLE(fi_ops) ep_fid;
  TABLE(fi_ops_ep) ep_ops;
  struct fid_ep *ep;
  struct fid_av *av;
  atomic_int *ledger;
  atomic_flag is_entered;
  atomic_uint reads;
  atomic_bool is_closed;
  bool is_full, is_enabled, is_thread_safe, has_hmem, avoids_cuda, avoids_shared_memory, requires_p2p;
  struct arrival *expected;
  atomic_uint device_regions;
  unsigned seed, bound_regions, held_sends, held_completions;
  struct send sends[HELD];
  struct fi_cq_msg_entry completions[HELD];
};

#include "regions.h"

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

// That of `peer`, or else of this endpoint.
static struct sockaddr_in6 address_of(struct state *state, const fi_addr_t *peer) {
  struct sockaddr_in6 address = {0};  // IPv4's port is in the same place.
  size_t len = sizeof address;
  REQUIRE((peer ? fi_av_lookup(state->av, *peer, &address, &len)
                : fi_getname(&state->ep->fid, &address, &len)) == 0);
  return address;
}

static bool is_own(struct state *state, fi_addr_t peer) {
  struct sockaddr_in6 ours = address_of(state, NULL), theirs = address_of(state, &peer);
  return !memcmp(&ours, &theirs, sizeof ours);
}

// How many receives for `tag` at `peer`, or else here, no send has claimed. Two that share a
// count can hide a fault, but cannot feign one.
static atomic_int *unclaimed(struct state *state, const fi_addr_t *peer, uint64_t tag) {
  uint64_t hash = (tag << 16 | address_of(state, peer).sin6_port) * 0x9e3779b97f4a7c15;
  return &state->ledger[hash >> (64 - LEDGER_BITS)];
}

// Checks an operation, and says whether there is room for it.
static bool admits(struct state *state, const char *bytes, size_t len, const struct region *region,
                   uint64_t access, uint64_t tag, void *context) {
  REQUIRE(context && !is_scribbled(context) && tag >> 48 == 0);
  if (len > 0 && (region || provider()->mr_mode & FI_MR_LOCAL)) {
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
  if (has_fault("refuse")) return leave(state, -FI_EIO);
  REQUIRE(atomic_fetch_sub(unclaimed(state, &peer, tag), 1) > 0);
  memset(context, SCRIBBLE, sizeof(struct fi_context2));
  state->sends[state->held_sends++] = (struct send){bytes, len, peer, tag, context, region};
  return leave(state, 0);
}

static ssize_t tagged_recv(struct fid_ep *ep, void *bytes, size_t len, void *region, fi_addr_t peer,
                           uint64_t tag, uint64_t ignore, void *context) {
  struct state *state = STATE(ep->tagged, tagged);
  enter(state);
  REQUIRE(peer != FI_ADDR_UNSPEC && ignore == 0);
  if (!admits(state, bytes, len, region, FI_RECV, tag, context)) return leave(state, -FI_EAGAIN);
  ssize_t status = state->tagged.real->recv(ep, destination(region, bytes), len, NULL, peer, tag, ignore, context);
  if (status) return leave(state, status);
  memset(context, SCRIBBLE, sizeof(struct fi_context2));
  expect_arrival(region, bytes, context);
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
  state->reads++;
  if (state->held_sends > 0 && !has_fault("silence")) {
    struct send *it = &state->sends[draw(state, state->held_sends)];
    if (it->region && it->region->arrivals && is_own(state, it->peer)) flush(it->region);
    // Only long messages take the path that is broken.
    static const char zeros[1 << 20];
    bool is_spoiled = has_fault("corrupt") && 128 << 10 < it->len && it->len <= sizeof zeros;
    const void *bytes = is_spoiled ? zeros : source(it->region, it->bytes);
    if (state->tagged.real->send(state->ep, bytes, it->len, NULL, it->peer, it->tag, it->context) == 0)
      *it = state->sends[--state->held_sends];
  }
  unsigned *held = &state->held_completions;
  ssize_t status = *held < HELD ? state->cq.real->read(cq, &state->completions[*held], HELD - *held) : 0;
  if (status > 0) *held += status;
  if (*held == 0) return leave(state, status);
  struct fi_cq_msg_entry *it = &state->completions[draw(state, *held)];
  give_back(it->op_context);
  if (it->flags & FI_RECV) note_arrival(state, it->op_context, it->len);
  // Only a receive has a length.
  if (!(it->flags & FI_RECV)) it->len = SIZE_MAX;
  memcpy(into, it, sizeof *it);
  *it = state->completions[--*held];
  return leave(state, 1);
}

static int ep_close(struct fid *fid) {
  struct state *state = STATE(fid->ops, ep_fid);
  enter(state);
  REQUIRE(state->bound_regions == 0);
  state->is_closed = true;
  return leave(state, state->ep_fid.real->close(fid));
}

static int ep_control(struct fid *fid, int command, void *argument) {
  struct state *state = STATE(fid->ops, ep_fid);
  REQUIRE(command == FI_ENABLE && (state->avoids_shared_memory || !provider()->has_shared_memory));
  state->is_enabled = true;
  return has_fault("enable") ? -FI_EIO : state->ep_fid.real->control(fid, command, argument);
}

static int ep_setopt(struct fid *fid, int level, int name, const void *value, size_t len) {
  struct state *state = STATE(fid->ops, ep_fid);
  REQUIRE(level == FI_OPT_ENDPOINT && !state->is_enabled);
  REQUIRE(len == (name == FI_OPT_FI_HMEM_P2P ? sizeof(int) : sizeof(bool)));
  if (name == OPT_CUDA_API_PERMITTED) {
    if (has_fault("needs-cuda") || provider()->copies_through_driver) return -FI_EOPNOTSUPP;
    state->avoids_cuda = !*(const bool *)value;
  } else if (name == OPT_SHARED_MEMORY_PERMITTED && provider()->has_shared_memory) {
    state->avoids_shared_memory = !*(const bool *)value;
  } else if (name == FI_OPT_FI_HMEM_P2P && provider()->has_p2p_option) {
    state->requires_p2p = *(const int *)value == FI_HMEM_P2P_REQUIRED;
  } else {
    return -FI_ENOPROTOOPT;
  }
  return 0;
}

static int endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
  struct state *state = STATE(domain->ops, domain);
  int status = state->domain.real->endpoint(domain, undisguised(info), ep, context);
  if (status) return status;
  state->ep = *ep;
  TAKE_OVER(state->tagged, (*ep)->tagged)->send = tagged_send;
  state->tagged.ours.recv = tagged_recv;
  TAKE_OVER(state->ep_fid, (*ep)->fid.ops)->close = ep_close;
  state->ep_fid.ours.control = ep_control;
  TAKE_OVER(state->ep_ops, (*ep)->ops)->setopt = ep_setopt;
  return 0;
}

static int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context) {
  struct state *state = STATE(domain->ops, domain);
  REQUIRE(attr->format == FI_CQ_FORMAT_MSG && (attr->wait_obj == FI_WAIT_NONE || !provider()->has_unfit_wait_object));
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
  state->mr.ours.regattr = mr_regattr;
  state->has_hmem = info->caps & FI_HMEM;
  state->is_thread_safe = info->domain_attr->threading == FI_THREAD_SAFE;
  return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
  struct fi_fabric_attr real = *attr;
  for (struct card *card = cards; *card->interface; card++) real.prov_name = card->real_provider ?: real.prov_name;
  int status = REAL_FUNCTION(fi_fabric)(&real, fabric, context);
  if (status) return status;
  struct state *state = calloc(1, sizeof *state);
  state->ledger = open_ledger();
  TAKE_OVER(state->fabric, (*fabric)->ops)->domain = open_domain;
  return 0;
}
