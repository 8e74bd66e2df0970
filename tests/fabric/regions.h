// Registered memory, on the host or on an emulated GPU.
//
// What arrives for a GPU stays out of its sight until the endpoint has read that region itself.

struct region {
  struct fid_mr mr;
  struct state *state;
  const char *start, *end;
  uint64_t access;
  bool is_bound, is_enabled, has_received;
  // For a GPU: where the card really finds the memory, and what is on its way there.
  char *on_device, *in_transit;
  struct arrival *arrivals;
};

struct arrival {
  struct arrival *next;
  struct region *region;
  void *context;
  size_t offset, len;
};

static atomic_size_t locked_bytes;

// STRICT_MEMLOCK is a `ulimit -l` in KiB that binds even root.
static size_t memory_limit(void) {
  return getenv("STRICT_MEMLOCK") ? strtoul(getenv("STRICT_MEMLOCK"), NULL, 10) << 10 : SIZE_MAX;
}

__attribute__((constructor)) static void lower_memory_limit(void) {
  struct rlimit limit = {memory_limit(), memory_limit()};
  if (memory_limit() != SIZE_MAX) setrlimit(RLIMIT_MEMLOCK, &limit);
}

static int region_close(struct fid *fid) {
  struct region *region = (struct region *)fid;
  REQUIRE(region->is_bound || !region->has_received || region->state->is_closed);
  region->state->bound_regions -= region->is_bound;
  if (!region->on_device) locked_bytes -= region->end - region->start;
  // The real endpoint may still be open, with receives for the bytes in transit.
  if (region->in_transit) madvise(region->in_transit, region->end - region->start, MADV_DONTNEED);
  free(region);
  return 0;
}

static int region_bind(struct fid *fid, struct fid *to, uint64_t flags) {
  struct region *region = (struct region *)fid;
  REQUIRE(provider()->mr_mode & FI_MR_ENDPOINT);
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

static struct region *new_region(struct fid *domain, const void *start, size_t len, uint64_t access) {
  static struct fi_ops ops = {
      .size = sizeof ops, .close = region_close, .bind = region_bind, .control = region_control};
  struct region *region = malloc(sizeof *region);
  *region = (struct region){.mr = {{FI_CLASS_MR, NULL, &ops}, region, (uintptr_t)region},
                            .state = STATE(((struct fid_domain *)domain)->mr, mr),
                            .start = start, .end = (const char *)start + len, .access = access,
                            .is_enabled = !(provider()->mr_mode & FI_MR_ENDPOINT)};
  return region;
}

static int mr_reg(struct fid *domain, const void *start, size_t len, uint64_t access, uint64_t offset,
                  uint64_t key, uint64_t flags, struct fid_mr **mr, void *context) {
  unsigned char is_resident = 0;
  size_t page = getpagesize();
  (void)key, (void)context;
  REQUIRE(offset == 0 && flags == 0 && mincore((char *)start + len - page, page, &is_resident) == 0);
  REQUIRE(is_resident & 1);
  if (locked_bytes + len > memory_limit()) return -FI_ENOMEM;
  locked_bytes += len;
  *mr = &new_region(domain, start, len, access)->mr;
  return 0;
}

static void *in_driver(enum fi_hmem_iface iface, const char *name) {
  const char *files[] = {[FI_HMEM_CUDA] = "libcuda.so.1", [FI_HMEM_ROCR] = "libamdhip64.so.7",
                         [FI_HMEM_ZE] = getenv("ZE_ENABLE_ALT_DRIVERS")};
  REQUIRE(FI_HMEM_CUDA <= iface && iface <= FI_HMEM_ZE);
  void *driver = dlopen(files[iface], RTLD_NOW | RTLD_NOLOAD);
  REQUIRE(driver && dlsym(driver, name));
  return dlsym(driver, name);
}

static int mr_regattr(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **mr) {
  struct state *state = STATE(((struct fid_domain *)domain)->mr, mr);
  REQUIRE(state->has_hmem && attr->iov_count == 1 && attr->offset == 0 && flags == FI_HMEM_DEVICE_ONLY);
  REQUIRE(state->is_thread_safe && !provider()->copies_through_driver);
  // A driver can wait for a stream, which waits for this endpoint's messages.
  for (unsigned reads = state->reads, waited_ms = 0; state->reads == reads && !state->is_closed; usleep(1000))
    REQUIRE(++waited_ms < 20000);
  if (attr->iface == FI_HMEM_CUDA) {
    int (*current)(void **) = in_driver(FI_HMEM_CUDA, "cuCtxGetCurrent");
    void *context = NULL;
    REQUIRE(current(&context) == 0 && context && state->avoids_cuda);
  } else {
    REQUIRE(state->requires_p2p || !provider()->has_p2p_option);
  }
  // The window through which cards reach a GPU can be small.
  if (has_fault("small-bar") && state->device_regions++ >= 2) return -FI_EFAULT;
  char *(*find)(size_t, const void *, size_t) = in_driver(attr->iface, "emulated_dma_address");
  const struct iovec bytes = *attr->mr_iov;
  struct region *region = new_region(domain, bytes.iov_base, bytes.iov_len, attr->access);
  region->on_device = find(attr->device.cuda, bytes.iov_base, bytes.iov_len);
  region->in_transit = mmap(NULL, bytes.iov_len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(region->on_device && region->in_transit != MAP_FAILED);
  // The card then reads back what it wrote, and the GPU never sees that.
  if (has_fault("astray")) region->on_device = region->in_transit;
  *mr = &region->mr;
  return 0;
}

// Where the real provider is to put a message.
static void *destination(struct region *region, char *bytes) {
  return region && region->on_device ? region->in_transit + (bytes - region->start) : bytes;
}

static void expect_arrival(struct region *region, char *bytes, void *context) {
  if (region) region->has_received = true;
  if (!region || !region->on_device) return;
  struct arrival *arrival = malloc(sizeof *arrival);
  *arrival = (struct arrival){region->state->expected, region, context, bytes - region->start, 0};
  region->state->expected = arrival;
}

static void note_arrival(struct state *state, void *context, size_t len) {
  struct arrival **link = &state->expected;
  while (*link && (*link)->context != context) link = &(*link)->next;
  struct arrival *it = *link;
  if (!it) return;
  *link = it->next;
  it->len = len;
  it->next = it->region->arrivals;
  it->region->arrivals = it;
}

static void flush(struct region *region) {
  for (struct arrival *it; (it = region->arrivals); free(it)) {
    memmove(region->on_device + it->offset, region->in_transit + it->offset, it->len);
    region->arrivals = it->next;
  }
}

// Where the real provider is to take a message from.
static const void *source(struct region *region, const char *bytes) {
  return region && region->on_device ? region->on_device + (bytes - region->start) : bytes;
}
