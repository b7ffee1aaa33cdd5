// wgmma: four warps multiply matrices that descriptors find in shared memory, in the background.
#include "machine.h"

namespace cudasim {
namespace {

constexpr int kRows = 16, kTerms = 16, kMostColumns = 256;  // Of one warp's part.

struct Pending {
  int columns;
  bool adds;
  uint32_t group, barrier;
  std::vector<uint32_t> chunks;  // The 16-byte pieces of its operands.
  std::vector<float*> places;    // Lane by lane.
  std::vector<float> product;
};

struct Warp {
  bool fenced;
  uint32_t groups;
  std::vector<Pending> pending;
};
Warp warps[kMaxThreads / kWarp];

// Reads `count` rows or columns of an operand from `first` on, as [position][term].
void read_operand(uint64_t descriptor, bool turned, bool is_bfloat, int first, int count, Pending& pending,
                  float (*values)[kTerms]) {
  auto field = [&](int bit) { return uint32_t(descriptor >> bit & 0x3FFF) << 4; };
  if (descriptor >> 62 != 1 || descriptor >> 49 & 7) fail("only the 128-byte swizzle with no base offset is simulated");
  auto widen = is_bfloat ? sim::from_bfloat16 : sim::from_half;
  // Only 18 bits of the address are in a descriptor, and dynamic shared memory does not start at 0 here.
  uint32_t start = field(0) < kDynamicStart ? field(0) + (1 << 18) : field(0);
  for (int position = first; position < first + count; position += turned ? 8 : 1) {
    for (int term = 0; term < kTerms; term += turned ? 1 : 8) {
      int line = turned ? term : position, within = turned ? position : term;
      uint32_t address = start + within / 64 * field(16) + line / 8 * field(32) + line % 8 * 128 + within % 64 * 2;
      address ^= (address >> 7 & 7) << 4;
      const uint16_t* chunk = read_by_proxy(address, pending.barrier);
      pending.chunks.push_back(address);
      for (int i = 0; i < 8; ++i) values[position - first + i * turned][term + i * !turned] = widen(chunk[i]);
    }
  }
}

}  // namespace

void forget_products() {
  for (Warp& warp : warps) warp = {};
}

void fence_sums(const Instruction&) {
  if (converge("wgmma.fence", kAllLanes, true)) warps[current->warp].fenced = true;
}

// The operands are the sums, two descriptors, whether to add, two signs, and whether each matrix is transposed.
void start_product(const Instruction& in) {
  current->instruction = &in;
  Thread* lanes = converge("wgmma.mma_async", kAllLanes, true);
  if (!lanes) return;
  Warp& warp = warps[current->warp];
  int sums = in.count - 7, columns = 2 * sums;
  const uint64_t* rest = in.values + sums;
  if (!warp.fenced) fail("no wgmma.fence comes between it and the last use of its registers");
  if (rest[3] != 1 || rest[4] != 1) fail("negated operands are not simulated");
  Pending& pending = warp.pending.emplace_back(Pending{columns, rest[2] != 0, warp.groups, clock.barrier});
  static float a[kRows][kTerms], b[kMostColumns][kTerms];
  read_operand(rest[0], rest[5], in.is_bfloat(), current->warp % 4 * kRows, kRows, pending, a);
  read_operand(rest[1], rest[6], in.is_bfloat(), 0, columns, pending, b);
  state.counters.multiply_adds += kRows * columns * kTerms;
  for (int lane = 0; lane < kWarp; ++lane) {
    const Instruction& own = *lanes[lane].instruction;
    if (own.values[sums] != rest[0] || own.values[sums + 1] != rest[1]) fail("the lanes give different descriptors");
    for (int r = 0; r < sums; ++r) {  // Each four registers are one fragment of mma.sync.
      const float *row = a[lane / 4 + r % 4 / 2 * 8], *column = b[r / 4 * 8 + lane % 4 * 2 + r % 2];
      double total = 0;
      for (int k = 0; k < kTerms; ++k) total += double(row[k]) * column[k];
      pending.places.push_back(static_cast<float*>(own.places[r]));
      pending.product.push_back(total);
    }
  }
}

void commit_products(const Instruction&) {
  if (converge("wgmma.commit_group", kAllLanes, true)) ++warps[current->warp].groups;
}

// Only now do the sums change, and the operands stop being read.
void await_products(const Instruction& in) {
  if (!converge("wgmma.wait_group", kAllLanes, true)) return;
  Warp& warp = warps[current->warp];
  auto done = warp.pending.begin();
  for (; done != warp.pending.end() && done->group + in.values[0] < warp.groups; ++done) {
    for (uint32_t address : done->chunks) read_by_proxy(address, done->barrier);
    for (size_t i = 0; i < done->places.size(); ++i)
      *done->places[i] = done->adds ? *done->places[i] + done->product[i] : done->product[i];
  }
  warp.pending.erase(warp.pending.begin(), done);
  warp.fenced = !warp.pending.empty();
}

}  // namespace cudasim
