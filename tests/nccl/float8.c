/* On which chips and runtimes the drop-in takes RCCL's 8-bit floats for anyccl's. The emulated driver is
 * only one of them, so this stands in for the two calls that say. */

#include <string.h>

#include "../../ffi/nccl/abi.h"
#include "expect.h"

static int version, chip;

static int get_version(int *value) { return *value = version, 0; }

static int get_chip(int *major, int *minor, int device) {
  return *major = chip / 10, *minor = chip % 10, device != 3;
}

void *driver_function(const char *name) {
  if (strcmp(name, "hipRuntimeGetVersion") == 0) return (void *)get_version;
  return strcmp(name, "hipDeviceComputeCapability") == 0 ? (void *)get_chip : NULL;
}

int main(void) {
  const struct {
    int chip;
    bool is_ocp;
  } chips[] = {{90, false}, {94, false}, {95, true}, {110, false}, {115, false}, {120, true}};
  for (size_t nth = 0; nth < sizeof chips / sizeof *chips; nth++) {
    chip = chips[nth].chip, version = 60443484;
    EXPECT(!vendor.has_our_float8(3));
    version = 70051831;
    EXPECT(vendor.has_our_float8(3) == chips[nth].is_ocp && !vendor.has_our_float8(0));
  }
  return 0;
}
