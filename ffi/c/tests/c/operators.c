/* Built-in and created operators. */

#include "harness.h"

static void built_in(anycclComm_t comm, int rank) {
  const int16_t in[RANKS] = {7, 12, 30};
  const struct {
    anycclRedOp_t op;
    int16_t result;
  } cases[] = {{anycclSum, 49}, {anycclProd, 2520}, {anycclMax, 30},   {anycclMin, 7},
               {anycclAvg, 16}, {anycclBitAnd, 4},  {anycclBitOr, 31}, {anycclBitXor, 21}};
  for (size_t i = 0; i < LENGTH(cases); i++) {
    int16_t out = 0;
    OK(anycclAllReduce(&in[rank], &out, 1, anycclInt16, cases[i].op, comm, NULL));
    CHECK(out == cases[i].result);
  }
}

static void host_scalar(anycclComm_t comm, int rank) {
  const anycclScalarResidence_t host = anycclScalarHostImmediate;
  float scalar = 0.5f * (float)(rank + 1), value = 4;
  anycclRedOp_t first, second;
  OK(anycclRedOpCreatePreMulSum(&first, &scalar, anycclFloat32, host, comm));
  scalar = 100;
  OK(anycclRedOpCreatePreMulSum(&second, &scalar, anycclFloat32, host, comm));
  CHECK(first == 5 && second == 6);
  REFUSED(anycclAllReduce(&value, &value, 1, anycclInt32, first, comm, NULL), "the factor is f32");

  OK(anycclGroupStart());
  OK(anycclAllReduce(&value, &value, 1, anycclFloat32, first, comm, NULL));
  OK(anycclRedOpDestroy(first, comm));
  OK(anycclGroupEnd());
  CHECK(value == 12);
  OK(anycclAllReduce(&value, &value, 1, anycclFloat32, second, comm, NULL));
  CHECK(value == 3600);
  OK(anycclRedOpDestroy(second, comm));

  REFUSED(anycclAllReduce(&value, &value, 1, anycclFloat32, first, comm, NULL), "operator 5");
  REFUSED(anycclRedOpDestroy(second, comm), "no created operator 6");
  REFUSED(anycclRedOpDestroy(anycclSum, comm), "no created operator 0");
  REFUSED(anycclRedOpCreatePreMulSum(&first, NULL, anycclFloat32, host, comm), "scalar is null");
  REFUSED(anycclRedOpCreatePreMulSum(&first, &scalar, 99, host, comm), "data type 99");
  REFUSED(anycclRedOpCreatePreMulSum(&first, &scalar, anycclFloat32, 2, comm), "residence 2");
}

/* The scalar is what earlier work on the stream leaves there, in a group or not. */
static void device_scalar(anycclComm_t comm, int rank) {
  const int32_t one = 1;
  int32_t ten = 10 * rank, out = 0;
  void *scalar;
  anycclRedOp_t op;
  anycclStream_t stream;
  OK(anycclMemAlloc(&scalar, sizeof one, comm));
  OK(anycclStreamCreate(&stream, comm));
  OK(anycclRedOpCreatePreMulSum(&op, scalar, anycclInt32, anycclScalarDevice, comm));
  CHECK(op == 5);

  OK(anycclAllReduce(&ten, scalar, 1, anycclInt32, anycclSum, comm, stream));
  OK(anycclAllReduce(&one, &out, 1, anycclInt32, op, comm, stream));
  OK(anycclStreamSynchronize(stream));
  CHECK(out == 90);

  OK(anycclAllReduce(&ten, scalar, 1, anycclInt32, anycclMax, comm, stream));
  OK(anycclGroupStart());
  OK(anycclAllReduce(&one, &out, 1, anycclInt32, op, comm, stream));
  OK(anycclRedOpDestroy(op, comm));
  OK(anycclGroupEnd());
  OK(anycclStreamSynchronize(stream));
  CHECK(out == 60);
  OK(anycclStreamDestroy(stream));
  OK(anycclMemFree(scalar, comm));
}

static void within_one_rank(anycclComm_t comm) {
  int32_t in[2] = {3, -4}, inout[3] = {5, 6, 7};
  anycclStream_t stream;
  OK(anycclStreamCreate(&stream, comm));
  OK(anycclReduceLocal(in, inout, 2, anycclInt32, anycclProd, stream));
  OK(anycclReduceLocal(in, inout, 2, anycclInt32, anycclMax, stream));
  OK(anycclReduceLocal(NULL, NULL, 0, anycclInt32, anycclSum, stream));
  OK(anycclStreamSynchronize(stream));
  CHECK(inout[0] == 15 && inout[1] == -4 && inout[2] == 7);
  REFUSED(anycclReduceLocal(in, inout, 2, anycclInt32, anycclAvg, stream), "within one rank");
  REFUSED(anycclReduceLocal(in, inout, 2, anycclFloat32, anycclBitOr, stream), "not defined on f32");
  REFUSED(anycclReduceLocal(inout + 1, inout, 2, anycclInt32, anycclSum, stream), "overlap");
  REFUSED(anycclReduceLocal(in, inout, SIZE_MAX, anycclInt32, anycclSum, stream), "overflows");
  REFUSED(anycclReduceLocal(NULL, inout, 2, anycclInt32, anycclSum, stream), "the input buffer");
  REFUSED(anycclReduceLocal(in, (char *)inout + 1, 1, anycclInt32, anycclSum, stream), "aligned");
  REFUSED(anycclReduceLocal(in, inout, 2, anycclInt32, anycclSum, NULL), "stream");
  OK(anycclStreamDestroy(stream));
}

static void one_rank(anycclComm_t comm, int rank) {
  built_in(comm, rank);
  host_scalar(comm, rank);
  device_scalar(comm, rank);
  within_one_rank(comm);
}

void test_operators(void) { on_each_rank(one_rank); }
