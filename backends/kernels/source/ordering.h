// Accesses to words that others use at the same time. Each target defines these in a file of its own.
// "System" is every device and CPU, and "device" is this one's blocks.

// Relaxed atomic accesses.
INLINE u32 load_system(const u32 *word);
INLINE u64 load_system(const u64 *word);
INLINE u64 load_device(const u64 *word);
INLINE void store_system(u32 *word, u32 value);
INLINE void store_system(u64 *word, u64 value);
INLINE void store_device(u64 *word, u64 value);

// The same for two words, of which only each is atomic. Neighbours are aligned as a pair. The other two
// take words that are PAIR_GAP apart.
INLINE void load_system_neighbours(const u64 *words, u64 &first, u64 &second);
INLINE void load_system_pair(const u64 *words, u64 &first, u64 &second);
INLINE void store_system_pair(u64 *words, u64 first, u64 second);

// A release store and a system fence, for orderings on which only the CPU relies.
INLINE void release_to_cpu(u64 *word, u64 value);
INLINE void fence_for_cpu();

// Each acquires for this thread's earlier loads, and releases for its later stores. A barrier on
// the other side extends that to the block.
INLINE void fence_system();
INLINE void fence_device();

// A barrier, which says whether every thread of the block passed true.
INLINE bool all_agree(bool vote);

// Lets other threads run between two looks at a word.
INLINE void sleep_briefly();

// A count of cycles, which wraps after CLOCK_MASK.
INLINE u32 read_clock();

// Each target also defines ADDRESS_IN_PARAMETER(parameter, field): where ordinary loads find an array in
// the kernel's only parameter.

#ifdef __CUDACC__
#include "ordering_ptx.h"
#elif defined(__HIP__)
#include "ordering_amdgpu.h"
#else
#error "this target has no memory orderings"
#endif
