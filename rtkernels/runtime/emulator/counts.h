// Counts a launch's traffic as a GPU's memory system would see it. Part of scheduler.cpp.
// Lanes run one after another here, so a warp's requests have to be put together again: between two waits,
// the n-th time that each lane passes one load or store belongs to the same request.
#include <map>

struct Counts { unsigned long long sectors, atomics, bank_conflicts; };

namespace {

constexpr unsigned SECTOR_BYTES = 32, BANKS = 32, BANK_BYTES = 4, WIDEST_ACCESS = 16;

struct Touch { uintptr_t address; unsigned lane, size; };

struct Instruction {
  unsigned passes[32] = {};
  std::vector<std::vector<Touch>> requests;
};

Counts* counts;  // null unless they are wanted
// By the kernel's code, the offset within a struct that it copies, and whether the memory is shared.
std::map<std::tuple<void*, size_t, bool>, Instruction> instructions;

size_t distinct(std::vector<uintptr_t>& items) {
  std::sort(items.begin(), items.end());
  items.erase(std::unique(items.begin(), items.end()), items.end());
  return items.size();
}

size_t sectors_of(const std::vector<Touch>& request) {
  std::vector<uintptr_t> sectors;
  for (const Touch& touch : request) sectors.push_back(touch.address / SECTOR_BYTES);
  return distinct(sectors);
}

// The banks serve 128 bytes' worth of lanes at once. Lanes that want the same word share it.
size_t conflicts_of(const std::vector<Touch>& request) {
  const unsigned words_each = std::max(request[0].size / BANK_BYTES, 1u), lanes_at_once = BANKS / words_each;
  size_t conflicts = 0;
  for (unsigned phase = 0; phase < words_each; ++phase) {
    std::vector<uintptr_t> words;
    for (const Touch& touch : request)
      for (unsigned word = 0; word < words_each && touch.lane / lanes_at_once == phase; ++word)
        words.push_back(touch.address / BANK_BYTES + word);
    distinct(words);
    unsigned in_bank[BANKS] = {}, passes = 1;
    for (uintptr_t word : words) passes = std::max(passes, ++in_bank[word % BANKS]);
    conflicts += passes - 1;
  }
  return conflicts;
}

void count_access(uintptr_t address, size_t size, bool shared, bool atomic, void* code) {
  counts->atomics += atomic && !shared;
  const unsigned lane = running % 32, width = std::min<size_t>(size & -size, WIDEST_ACCESS);
  for (size_t offset = 0; offset < size; offset += width) {
    Instruction& instruction = instructions[{code, offset, shared}];
    const unsigned pass = instruction.passes[lane]++;
    if (pass == instruction.requests.size()) instruction.requests.emplace_back();
    instruction.requests[pass].push_back({address + offset, lane, width});
  }
}

// Once every lane of the running warp waits or has finished.
void count_requests() {
  for (const auto& [key, instruction] : instructions)
    for (const auto& request : instruction.requests) {
      if (std::get<2>(key)) counts->bank_conflicts += conflicts_of(request);
      else counts->sectors += sectors_of(request);
    }
  instructions.clear();
}

}  // namespace

// Later launches add to `totals`, until this is called with null.
extern "C" void count_into(Counts* totals) { counts = totals, instructions.clear(); }
