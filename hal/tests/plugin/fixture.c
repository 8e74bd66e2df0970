/* The example backend, with the statements in CHANGE applied to its table. */

#define anycclBackendEntry example_entry
#include "example.c"
#undef anycclBackendEntry

uint32_t bad_status(void *device, size_t *stream) { return fail(99, "from the future"); }

uint32_t bad_location(void *device, const void *ptr, uint32_t *location) {
  *location = 77;
  return OK;
}

uint32_t bad_address(void *device, size_t bytes, uint32_t kind, void **ptr) {
  *ptr = NULL;
  return OK;
}

uint32_t later_finish(void *device, const anycclBackendFold_t *fold, size_t stream) {
  anycclBackendFold_t later = *fold;
  later.finish = ANYCCL_FINISH_AVERAGE + 1;
  return reduce(device, &later, stream);
}

uint32_t full_heap(void *device, size_t *event) { return no_memory(); }

const anycclBackend_t *anycclBackendEntry(void) {
  static struct {
    anycclBackend_t table;
    char later[64];
  } longer;
  anycclBackend_t *t = &longer.table;
  *t = *example_entry();
  memset(longer.later, 0xff, sizeof longer.later);
  CHANGE;
  return t;
}
