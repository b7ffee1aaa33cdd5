// Inline PTX: reading an asm statement's text, and the instructions that are simulated.
#include <ctype.h>
#include <stdlib.h>

#include <algorithm>

#include "machine.h"

namespace cudasim {
namespace {

// %N, a number, or in brackets their sum.
struct Argument {
  int operand;  // -1 for none.
  uint64_t constant;
};

}  // namespace

struct Form {
  const char* name;
  int arch;
  // D is a 32-bit destination, F a float one. r and f are such sources, and n is a constant.
  // l is a 64-bit source. S and G are shared and global addresses. Braces are as in the text.
  const char* shape;
  void (*run)(const Instruction&);
  int count = 0;  // Of matrices, or of registers in B.
  bool flag = false;
};

struct Parsed {
  const Form* form;
  int count;
  Argument arguments[kMaxArguments];
};

bool Instruction::is_bfloat() const { return form->flag; }

namespace {

void copy_async(const Instruction& in) {
  uint64_t size = in.values[2], valid = in.count > 3 ? in.values[3] : size;
  if (in.form->flag && size != 16) fail("it copies 16 bytes, not %lu", size);
  if (size != 4 && size != 8 && size != 16) fail("it copies 4, 8 or 16 bytes, not %lu", size);
  if (valid > size) fail("the source size %lu is above the copy's size %lu", valid, size);
  start_copy(in.values[0], reinterpret_cast<const char*>(in.values[1]), size, valid);
}

void commit_group(const Instruction&) { ++current->groups; }

void wait_group(const Instruction& in) {
  if (current->groups > in.values[0]) finish_copies(current->groups - in.values[0]);
}

void wait_all(const Instruction&) { finish_copies(++current->groups); }

void store_words(const Instruction& in) {
  uint32_t words[4];
  std::copy_n(in.values + 1, in.count - 1, words);
  store_shared(in.values[0], words, 4 * (in.count - 1));
}

void extreme(const Instruction& in) {
  float a = in.real(1), b = in.real(2);
  if (is_poison(a) || is_poison(b)) return in.set(0, kPoison32);
  if (a != a || b != b) return in.set(0, 0x7FFFFFFF);
  in.set(0, (a == b ? !__builtin_signbit(a) : a > b) == in.form->flag ? a : b);
}

// Lanes 8m to 8m + 7 give the rows of matrix m. Lane i gets elements 2 * (i % 4) and the next of row i / 4,
// or with .trans of column i / 4.
void load_matrices(const Instruction& in) {
  int count = in.form->count;
  // Before sm_80, the addresses that are not used must be valid too.
  if (current->lane < 8 * count || state.arch < 80)
    current->row = read_row(in.values[count], current->lane < 8 * count);
  current->instruction = &in;
  Thread* lanes = converge(in.form->name, kAllLanes, true);
  if (!lanes) return;
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int m = 0; m < count; ++m) {
      const Thread* rows = lanes + 8 * m;
      int group = lane / 4, pair = lane % 4 * 2;
      auto element = [&](int i) -> uint32_t { return in.form->flag ? rows[i].row[group] : rows[group].row[i]; };
      lanes[lane].instruction->set(m, element(pair) | element(pair + 1) << 16);
    }
  }
}

// With g = lane / 4 and p = 2 * (lane % 4), each register of A or B holds two neighbours along k:
//   A's register r is at row g + 8 * (r % 2), k = p + 8 * (r / 2);   B's is at k = p + 8 * r, column g.
// Register r of C and D is at row g + 8 * (r / 2), column p + r % 2.
void multiply(const Instruction& in) {
  current->instruction = &in;
  Thread* lanes = converge(in.form->name, kAllLanes, true);
  if (!lanes) return;
  int halves = in.form->count, first_a = 4, first_b = first_a + 2 * halves, first_c = first_b + halves;
  auto widen = in.form->flag ? sim::from_bfloat16 : sim::from_half;
  state.counters.multiply_adds += 16 * 8 * 8 * halves;
  double a[16][16], b[16][8], d[16][8];
  for (int lane = 0; lane < kWarp; ++lane) {
    const Instruction& own = *lanes[lane].instruction;
    int g = lane / 4, p = lane % 4 * 2;
    for (int i = 0; i < 2; ++i) {
      for (int r = 0; r < 2 * halves; ++r)
        a[g + 8 * (r % 2)][p + 8 * (r / 2) + i] = widen(own.values[first_a + r] >> 16 * i);
      for (int r = 0; r < halves; ++r) b[p + 8 * r + i][g] = widen(own.values[first_b + r] >> 16 * i);
    }
    for (int r = 0; r < 4; ++r) d[g + 8 * (r / 2)][p + r % 2] = own.real(first_c + r);
  }
  // The order and the rounding of the sum are not specified. Here it is rounded once.
  for (int i = 0; i < 16; ++i)
    for (int k = 0; k < 8 * halves; ++k)
      for (int j = 0; j < 8; ++j) d[i][j] += a[i][k] * b[k][j];
  for (int lane = 0; lane < kWarp; ++lane)
    for (int r = 0; r < 4; ++r)
      lanes[lane].instruction->set(r, float(d[lane / 4 + 8 * (r / 2)][lane % 4 * 2 + r % 2]));
}

// With g = lane / 4 and p = 4 * (lane % 4), each register of A or B holds four neighbours along k. With 16 rows,
//   A's register r is at row g + 8 * (r % 2), k = p + 16 * (r / 2);   B's is at k = p + 16 * r, column g.
// With 8 rows each has only its first register. C and D lie as they do for floats, and the sums wrap.
void multiply_bytes(const Instruction& in) {
  current->instruction = &in;
  Thread* lanes = converge(in.form->name, kAllLanes, true);
  if (!lanes) return;
  int halves = in.form->count, first_a = 2 * halves, first_b = first_a + halves * halves, first_c = first_b + halves;
  state.counters.multiply_adds += 8 * halves * 8 * 16 * halves;
  int8_t a[16][32], b[8][32];
  for (int lane = 0; lane < kWarp; ++lane) {
    const uint64_t* own = lanes[lane].instruction->values;
    int g = lane / 4, p = lane % 4 * 4;
    for (int r = 0; r < halves * halves; ++r) memcpy(&a[g + 8 * (r % 2)][p + 16 * (r / 2)], own + first_a + r, 4);
    for (int r = 0; r < halves; ++r) memcpy(&b[g][p + 16 * r], own + first_b + r, 4);
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    const Instruction& own = *lanes[lane].instruction;
    for (int r = 0; r < 2 * halves; ++r) {
      uint32_t sum = own.values[first_c + r];
      for (int k = 0; k < 16 * halves; ++k) sum += a[lane / 4 + 8 * (r / 2)][k] * b[lane % 4 * 2 + r % 2][k];
      own.set(r, sum);
    }
  }
}

// Each of the selector's low four nibbles picks one of eight bytes, or with its top bit repeats that byte's sign.
void permute_bytes(const Instruction& in) {
  uint64_t bytes = uint32_t(in.values[1]) | in.values[2] << 32;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    int selector = in.values[3] >> 4 * i;
    uint32_t byte = bytes >> 8 * (selector & 7) & 255;
    result |= (selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  in.set(0, result);
}

#define SUMS "FFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFF"  // Of 64 columns.
#define WGMMA(n, sums)                                                                                   \
  {"wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16", 90, "{" sums "}llnnnnn", start_product}, \
  {"wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16", 90, "{" sums "}llnnnnn", start_product, 0, true}

constexpr Form kForms[] = {
    {"cp.async.ca.shared.global", 80, "SGn", copy_async},
    {"cp.async.ca.shared.global", 80, "SGnr", copy_async},
    {"cp.async.cg.shared.global", 80, "SGn", copy_async, 0, true},
    {"cp.async.cg.shared.global", 80, "SGnr", copy_async, 0, true},
    {"cp.async.commit_group", 80, "", commit_group},
    {"cp.async.wait_group", 80, "n", wait_group},
    {"cp.async.wait_all", 80, "", wait_all},
    {"ldmatrix.sync.aligned.m8n8.x1.shared.b16", 75, "{D}S", load_matrices, 1},
    {"ldmatrix.sync.aligned.m8n8.x2.shared.b16", 75, "{DD}S", load_matrices, 2},
    {"ldmatrix.sync.aligned.m8n8.x4.shared.b16", 75, "{DDDD}S", load_matrices, 4},
    {"ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16", 75, "{D}S", load_matrices, 1, true},
    {"ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16", 75, "{DD}S", load_matrices, 2, true},
    {"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", 75, "{DDDD}S", load_matrices, 4, true},
    {"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32", 75, "{FFFF}{rr}{r}{ffff}", multiply, 1},
    {"mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32", 80, "{FFFF}{rr}{r}{ffff}", multiply, 1, true},
    {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", 80, "{FFFF}{rrrr}{rr}{ffff}", multiply, 2},
    {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", 80, "{FFFF}{rrrr}{rr}{ffff}", multiply, 2, true},
    {"mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32", 75, "{DD}{r}{r}{rr}", multiply_bytes, 1},
    {"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32", 80, "{DDDD}{rrrr}{rr}{rrrr}", multiply_bytes, 2},
    {"prmt.b32", 75, "Drrr", permute_bytes},
    WGMMA(64, SUMS), WGMMA(128, SUMS SUMS), WGMMA(192, SUMS SUMS SUMS), WGMMA(256, SUMS SUMS SUMS SUMS),
    {"wgmma.fence.sync.aligned", 90, "", fence_sums},
    {"wgmma.commit_group.sync.aligned", 90, "", commit_products},
    {"wgmma.wait_group.sync.aligned", 90, "n", await_products},
    {"fence.proxy.async.shared::cta", 90, "", [](const Instruction&) { fence_proxy(); }},
    {"st.shared.v2.b32", 75, "S{rr}", store_words},
    {"st.shared.v4.b32", 75, "S{rrrr}", store_words},
    {"max.NaN.f32", 80, "Fff", extreme, 0, true},
    {"min.NaN.f32", 80, "Fff", extreme},
};

const char* skip(const char* at, const char* these = " \t\n") { return at + strspn(at, these); }

bool accept(const char*& at, char expected) {
  at = skip(at);
  return *at == expected && ++at;
}

bool read_argument(const char*& at, Argument& argument) {
  argument = {-1, 0};
  bool named = accept(at, '%');
  if (!isdigit(*at)) return false;
  uint64_t number = strtoull(at, const_cast<char**>(&at), 0);
  named ? void(argument.operand = number) : void(argument.constant = number);
  return true;
}

bool fits(char role, const Operand& operand) {
  char letter = operand.letter;
  bool word = letter == 'r' || letter == 'f', readable = operand.mode != '=';
  switch (role) {
    case 'D': return word && operand.mode;
    case 'F': return letter == 'f' && operand.mode;
    case 'r': return (letter == 'r' || letter == 'n') && readable;
    case 'f': return letter == 'f' && readable;
    case 'S': return (letter == 'r' || letter == 'l') && readable;
    case 'l':
    case 'G': return letter == 'l' && readable;
    default: return letter == 'n';
  }
}

// Reads the arguments as `form` wants them. Returns the rest of the text, or null if they do not fit.
const char* read_arguments(const char* at, const Form& form, const Operand* operands, int count, Parsed& parsed) {
  parsed.form = &form;
  parsed.count = 0;
  for (const char* role = form.shape; *role; ++role) {
    if (role != form.shape && role[-1] != '{' && *role != '}' && !accept(at, ',')) return nullptr;
    if (*role == '{' || *role == '}') {
      if (!accept(at, *role)) return nullptr;
      continue;
    }
    bool address = *role == 'S' || *role == 'G';
    Argument& argument = parsed.arguments[parsed.count++];
    if ((address && !accept(at, '[')) || !read_argument(at, argument)) return nullptr;
    int i = argument.operand;
    if (i < 0 ? *role != 'n' && *role != 'r' : i >= count || !fits(*role, operands[i])) return nullptr;
    if (address && accept(at, '+')) {
      Argument offset;
      if (!read_argument(at, offset) || (offset.operand >= 0)) return nullptr;
      argument.constant = offset.constant;
    }
    if (address && !accept(at, ']')) return nullptr;
  }
  return accept(at, ';') ? skip(at) : nullptr;
}

Parsed parse(const char* text, const Operand* operands, int count) {
  const char* name = skip(text);
  int length = strcspn(name, " \t\n;{[");
  bool known = false;
  for (const Form& form : kForms) {
    if (strncmp(name, form.name, length) || form.name[length]) continue;
    known = true;
    if (state.arch < form.arch) fail("%s needs sm_%d, and this is sm_%d", form.name, form.arch, state.arch);
    Parsed parsed;
    const char* rest = read_arguments(name + length, form, operands, count, parsed);
    if (rest && *rest) fail("only one instruction in each asm statement is simulated");
    if (rest) return parsed;
  }
  if (known) fail("the operands do not fit %.*s", length, name);
  fail("the PTX instruction %.*s is not simulated", length, name);
}

// By the address of the statement, as two with one text may differ in their constraints.
std::vector<std::pair<const void*, Parsed>> statements;

const Parsed& look_up(const char* text, const Operand* operands, int count, const void* address) {
  auto before = [](const auto& entry, const void* key) { return entry.first < key; };
  auto at = std::lower_bound(statements.begin(), statements.end(), address, before);
  if (at == statements.end() || at->first != address)
    at = statements.insert(at, {address, parse(text, operands, count)});
  return at->second;
}

}  // namespace

void forget_statements() { statements.clear(); }

void execute(const char* text, const Operand* operands, int count, const void* return_address) {
  enter("asm", return_address);
  const Parsed& parsed = look_up(text, operands, count, return_address);
  enter(parsed.form->name, return_address);
  Instruction in;
  in.form = parsed.form;
  in.count = parsed.count;
  for (int i = 0; i < parsed.count; ++i) {
    auto [index, constant] = parsed.arguments[i];
    const Operand* operand = index < 0 ? nullptr : operands + index;
    uint64_t bits = operand ? operand->bits : 0;
    in.places[i] = operand ? operand->place : nullptr;
    if (in.places[i]) {
      if (in.places[i] < current->fiber->stack_begin || in.places[i] >= current->fiber->stack_end)
        fail("an output that is not a local variable is not simulated");
      memcpy(&bits, in.places[i], operand->letter == 'l' ? 8 : 4);
    }
    in.values[i] = operand && operand->letter == 'r' ? uint32_t(bits + constant) : bits + constant;
  }
  in.form->run(in);
}

}  // namespace cudasim
