/*
 * The ranks share an integral for pi, and add up their parts.
 *
 *   cc pi.c -o pi $(pkg-config --cflags --libs anyccl)
 *   anyccl run -n 4 -- ./pi
 */

#include <anyccl.h>
#include <stdio.h>
#include <stdlib.h>

static void check(anycclResult_t result) {
  if (result == anycclSuccess) return;
  fprintf(stderr, "%s: %s\n", anycclGetErrorString(result), anycclGetLastError(NULL));
  exit(EXIT_FAILURE);
}

int main(void) {
  const int slices = 1000000;
  anycclComm_t comm;
  int rank, ranks;
  check(anycclCommInitFromEnv(&comm));
  check(anycclCommUserRank(comm, &rank));
  check(anycclCommCount(comm, &ranks));

  double area = 0;
  for (int slice = rank; slice < slices; slice += ranks) {
    const double x = (slice + 0.5) / slices;
    area += 4 / (1 + x * x) / slices;
  }

  /* With no stream, the call blocks until the sum is here. */
  check(anycclAllReduce(&area, &area, 1, anycclFloat64, anycclSum, comm, NULL));
  if (rank == 0) printf("%d ranks: pi is %.8f\n", ranks, area);
  check(anycclCommDestroy(comm));
  return 0;
}
