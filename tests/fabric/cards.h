// The search for providers. Each interface in STRICT_INTERFACE passes for a card, whose link is down if
// the name has a `-` before it.

#define MOST_CARDS 8

static struct card {
  char interface[IF_NAMESIZE], *real_provider;
  struct fid_nic nic;
  struct fi_bus_attr bus;
  struct fi_link_attr link;
} cards[MOST_CARDS];

static int close_nothing(struct fid *fid) { return !fid; }

__attribute__((constructor)) static void list_cards(void) {
  static struct fi_ops ops = {.size = sizeof ops, .close = close_nothing};
  char *names = strdup(getenv("STRICT_INTERFACE") ?: "lo"), *rest = names, *name;
  for (struct card *card = cards; (name = strsep(&rest, ",")); card++) {
    REQUIRE(card < cards + MOST_CARDS - 1);
    card->link.state = *name == '-' ? FI_LINK_DOWN : FI_LINK_UP;
    snprintf(card->interface, sizeof card->interface, "%s", name + (*name == '-'));
    card->bus = (struct fi_bus_attr){FI_BUS_PCI, {{0xfff0, card - cards, 0, 0}}};
    card->nic = (struct fid_nic){.fid.ops = &ops, .bus_attr = &card->bus, .link_attr = &card->link};
  }
  free(names);
}

static void rename_to(char **name, const char *text) {
  free(*name);
  *name = strdup(text);
}

// The real library must see what it offered.
static struct fi_info *undisguised(const struct fi_info *info) {
  struct card *card = container_of(info->nic, struct card, nic);
  REQUIRE(card->link.state == FI_LINK_UP && !strstr(info->domain_attr->name, "autoselect"));
  struct fi_info bare = *info;
  bare.nic = NULL;
  struct fi_info *copy = fi_dupinfo(&bare);
  rename_to(&copy->fabric_attr->prov_name, card->real_provider);
  rename_to(&copy->domain_attr->name, card->interface);
  bool is_ipv6 = ((struct sockaddr *)copy->src_addr)->sa_family == AF_INET6;
  copy->addr_format = is_ipv6 ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
  copy->mode = copy->domain_attr->mr_mode = 0;
  copy->caps &= ~FI_HMEM;
  return copy;
}

// The real library's first offer for a card, in disguise.
static struct fi_info *offer_of(struct card *card, const struct fi_info *hints, int mr_mode) {
  struct fi_info *plain = fi_dupinfo(hints), *all = NULL;
  plain->mode = plain->domain_attr->mr_mode = 0;
  plain->caps &= ~FI_HMEM;
  int status = REAL_FUNCTION(fi_getinfo)(REAL_FUNCTION(fi_version)(), NULL, NULL, 0, plain, &all);
  fi_freeinfo(plain);
  struct fi_info *found = status ? NULL : all;
  while (found && strcmp(found->domain_attr->name, card->interface)) found = found->next;
  struct fi_info *list = found ? fi_dupinfo(found) : NULL;
  fi_freeinfo(all);
  if (!list) return NULL;
  if (list->nic) fi_close(&list->nic->fid);
  if (!card->real_provider) card->real_provider = strdup(list->fabric_attr->prov_name);
  char domain[32];
  snprintf(domain, sizeof domain, provider()->domain_format, (int)(card - cards));
  rename_to(&list->domain_attr->name, domain);
  rename_to(&list->fabric_attr->prov_name, provider()->name);
  if (!provider()->has_ip) list->addr_format = FI_FORMAT_UNSPEC;
  list->nic = &card->nic;
  list->caps = (list->caps & ~FI_HMEM) | (hints->caps & FI_HMEM);
  list->mode = provider()->mode;
  list->domain_attr->mr_mode = mr_mode;
  list->ep_attr->mem_tag_format = (1ULL << 48) - 1;
  return list;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **list) {
  REQUIRE(version <= fi_version() && !node && !service && !flags);
  if (!hints || version < provider()->oldest_api || provider()->mode & ~hints->mode) return -FI_ENODATA;
  int mr_mode = provider()->mr_mode | (hints->caps & FI_HMEM ? FI_MR_HMEM : 0);
  if (mr_mode & ~hints->domain_attr->mr_mode || (hints->caps & FI_HMEM && has_fault("no-hmem"))) return -FI_ENODATA;
  struct fi_info **end = list;
  if (provider()->has_autoselect && (*end = offer_of(cards, hints, mr_mode))) {
    rename_to(&(*end)->domain_attr->name, "autoselect_one:irdma0;irdma1");
    end = &(*end)->next;
  }
  for (struct card *card = cards; *card->interface; card++)
    if ((*end = offer_of(card, hints, mr_mode))) end = &(*end)->next;
  return end == list ? -FI_ENODATA : 0;
}

uint32_t fi_version(void) { return FI_VERSION(1, 22); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL_FUNCTION(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL_FUNCTION(fi_freeinfo)(info); }
const char *fi_strerror(int number) { return REAL_FUNCTION(fi_strerror)(number); }
