/* The mixed job, in terms that both NCCL and anyccl have. Rank 0 is a drop-in's client. The includer
 * defines API(Name), and `upload` and `download` for COUNT * RANKS floats.
 * cudarc/src/main.rs is rank 0 of the same job. */

enum { RANKS = 3, COUNT = 50000, ALL = RANKS * COUNT, ROOT = 1 };

static void upload(void *device, const float *values);
static void download(float *values, const void *device);

static float input_of(int rank, int index) { return (float)(rank + index % 7); }
static float sum_at(int index) { return (float)(3 + RANKS * (index % 7)); }

#define EXPECT_OUTPUT(count, expected)                                    \
  download(values, output);                                               \
  for (int at = 0; at < (count); at++) EXPECT(values[at] == (expected))

static void run_job(int rank, API(Comm_t) comm, Stream stream, void *input, void *output) {
  static float values[ALL];
  for (int at = 0; at < ALL; at++) values[at] = input_of(rank, at);
  upload(input, values);
  API(DataType_t) type = API(Float32);

  OK(API(AllReduce)(input, output, ALL, type, API(Sum), comm, stream));
  EXPECT_OUTPUT(ALL, sum_at(at));
  OK(API(Broadcast)(input, output, ALL, type, ROOT, comm, stream));
  EXPECT_OUTPUT(ALL, input_of(ROOT, at));
  OK(API(Reduce)(input, output, ALL, type, API(Max), 0, comm, stream));
  EXPECT_OUTPUT(rank == 0 ? ALL : 0, input_of(RANKS - 1, at));
  OK(API(AllGather)(input, output, COUNT, type, comm, stream));
  EXPECT_OUTPUT(ALL, input_of(at / COUNT, at % COUNT));
  OK(API(ReduceScatter)(input, output, COUNT, type, API(Avg), comm, stream));
  EXPECT_OUTPUT(COUNT, sum_at(rank * COUNT + at) / RANKS);

  int last = (rank + RANKS - 1) % RANKS;
  OK(API(GroupStart)());
  OK(API(Send)(input, ALL, type, (rank + 1) % RANKS, comm, stream));
  OK(API(Recv)(output, ALL, type, last, comm, stream));
  OK(API(GroupEnd)());
  EXPECT_OUTPUT(ALL, input_of(last, at));
}
