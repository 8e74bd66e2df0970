// Heat spreads around a ring of cells. Each rank has a stretch of them, and swaps its end cells
// with its neighbours at every step.

#include <algorithm>
#include <anyccl.hpp>
#include <cstdio>
#include <numeric>
#include <vector>

int main() try {
  const std::size_t cells = 8;
  const auto comm = anyccl::Communicator::from_env();
  const int left = (comm.rank() + comm.size() - 1) % comm.size();
  const int right = (comm.rank() + 1) % comm.size();

  // The first and last elements are copies of the neighbours' cells.
  std::vector<double> now(cells + 2), next(cells + 2);
  if (comm.rank() == 0) now[1] = 100;

  for (int step = 0; step < 200; step++) {
    anyccl::Group exchange;
    comm.send(&now[1], 1, left);
    comm.recv(&now[cells + 1], 1, right);
    comm.send(&now[cells], 1, right);
    comm.recv(&now[0], 1, left);
    exchange.end();
    for (std::size_t i = 1; i <= cells; i++) next[i] = (now[i - 1] + 2 * now[i] + now[i + 1]) / 4;
    now.swap(next);
  }

  double total = std::accumulate(now.begin() + 1, now.end() - 1, 0.0);
  double peak = *std::max_element(now.begin() + 1, now.end() - 1);
  anyccl::Stream stream(comm);
  comm.all_reduce(&total, &total, 1, anycclSum, stream);
  comm.all_reduce(&peak, &peak, 1, anycclMax, stream);
  stream.synchronize();
  if (comm.rank() == 0) std::printf("%d ranks: total %.3f, peak %.3f\n", comm.size(), total, peak);
} catch (const anyccl::Error &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
