// What each provider demands, after its manual page, and how a broken rule ends the process.

#define REQUIRE(rule) ((rule) ? (void)0 : broken(#rule))
#define REAL_FUNCTION(name) ((__typeof__(name) *)dlsym(dlopen(REAL, RTLD_NOW), #name))
#define BASIC (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
// The headers may be too old to have these.
#define OPT_CUDA_API_PERMITTED 10
#define OPT_SHARED_MEMORY_PERMITTED 11

struct provider {
  const char *key, *name, *domain_format;
  uint32_t oldest_api;
  uint64_t mode;
  int mr_mode;
  bool has_ip, has_unfit_wait_object, has_shared_memory, has_p2p_option, copies_through_driver, has_autoselect;
};

static const struct provider PROVIDERS[] = {
    {"verbs", "verbs;ofi_rxm", "mlx5_%d", .mode = FI_CONTEXT2, .mr_mode = FI_MR_LOCAL | BASIC, .has_ip = true,
     .copies_through_driver = true},
    {"efa", "efa", "rdmap%d-rdm", FI_VERSION(1, 18), .mr_mode = FI_MR_LOCAL | BASIC, .has_shared_memory = true,
     .has_p2p_option = true},
    {"cxi", "cxi", "cxi%d", .mr_mode = FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY, .has_unfit_wait_object = true},
    {"psm3", "psm3", "irdma%d", .mode = FI_CONTEXT, .has_unfit_wait_object = true, .has_autoselect = true},
};

static _Noreturn void broken(const char *rule) {
  fprintf(stderr, "strict libfabric: broken rule: %s\n", rule);
  abort();
}

static const struct provider *provider(void) {
  for (size_t nth = 0; nth < sizeof PROVIDERS / sizeof *PROVIDERS; nth++)
    if (!strcmp(getenv("STRICT_PROVIDER") ?: "verbs", PROVIDERS[nth].key)) return &PROVIDERS[nth];
  broken("STRICT_PROVIDER names a provider");
}

static bool has_fault(const char *name) { return !strcmp(getenv("STRICT_FAULT") ?: "", name); }
