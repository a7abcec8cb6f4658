// Drives the index, the queue, the cache and the DRAM store on plain threads, without torch.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <map>
#include <random>

#include "cpu/threads.h"
#include "kv/store.h"

#define EXPECT(condition) \
  ((condition) ? void() : (std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)))

int tbegen::cpu::available_threads() { return 3; }

void tbegen::cpu::run_on_threads(int threads, void (*body)(void*, int), void* context) {
  std::vector<std::thread> pool;
  for (int thread = 0; thread < threads; ++thread) pool.emplace_back(body, context, thread);
  for (std::thread& thread : pool) thread.join();
}

namespace {

using namespace tbegen::kv;

struct Disk {
  std::mutex mutex;
  std::map<std::pair<int, int64_t>, std::vector<char>> records;
  std::mutex gate;  // a write waits while a scenario holds it
  std::atomic<bool> is_full{false}, is_unreadable{false};
};

struct FakeBacking : Backing {
  explicit FakeBacking(Disk& disk) : disk(disk) {}

  void read(const Read& read) override {
    if (disk.is_unreadable) throw std::runtime_error("unreadable");
    std::this_thread::yield();
    const std::lock_guard lock(disk.mutex);
    for (size_t i = 0; i < read.count; ++i) {
      const auto found = disk.records.find({read.table, read.ids[i]});
      if (read.found[i] || found == disk.records.end()) continue;
      std::memcpy(read.records + i * read.record_bytes, found->second.data(), read.record_bytes);
      read.found[i] = true;
    }
  }
  void scan(int64_t from, size_t count, Records& page) override {
    const std::lock_guard lock(disk.mutex);
    auto at = disk.records.lower_bound({page.table, from});
    for (; count-- && at != disk.records.end() && at->first.first == page.table; ++at) {
      std::memcpy(page.add(at->first.second), at->second.data(), page.record_bytes);
    }
  }
  void write(const Records& records) override {
    const std::lock_guard gate(disk.gate);
    if (disk.is_full) throw std::runtime_error("full");
    const std::lock_guard lock(disk.mutex);
    for (size_t i = 0; i < records.ids.size(); ++i) {
      disk.records[{records.table, records.ids[i]}].assign(records.at(i), records.at(i + 1));
      if (records.record_bytes == 0) disk.records.erase({records.table, records.ids[i]});
    }
  }
  void clear() override { disk.records.clear(); }
  int64_t sync() override { return 0; }
  int64_t memory_bytes() override { return 0; }

  Disk& disk;
};

template <class F>
bool throws(F&& f) {
  try {
    f();
  } catch (const std::runtime_error&) {
    return true;
  }
  return false;
}

// A record is one byte. 0 stands for none.
Records one(int64_t id, char value) { return {0, 1, {id}, {value}}; }

char read_one(WriteQueue& queue, int64_t id) {
  char value = 0, found = false;
  queue.read({0, 1, 1, &id, &value, &found});
  return found ? value : 0;
}

void index_agrees_with_a_map() {
  Index index(3);
  std::map<int64_t, Slot> model;
  std::mt19937_64 random(0);
  for (Slot slot = 0; slot < 60'000; ++slot) {
    const int64_t id = int64_t(random() % (1 + slot / 8) << 50);
    const auto found = model.find(id);
    EXPECT(index.find(id) == (found == model.end() ? kNoSlot : found->second));
    if (found == model.end()) {
      index.insert(id, model[id] = slot);
    } else {
      index.erase(id);
      model.erase(found);
    }
  }
}

void reads_see_stalled_writes_and_closing_drains() {
  Disk disk;
  FakeBacking backing(disk);
  disk.records[{0, 3}] = disk.records[{0, 4}] = {'o'};
  {
    WriteQueue queue(backing, 1000, true);
    const std::lock_guard stall(disk.gate);
    queue.push(one(1, 'a'));
    queue.push(one(1, 'b'));
    queue.push({0, 0, {3}, {}});
    EXPECT(read_one(queue, 1) == 'b' && read_one(queue, 3) == 0 && read_one(queue, 4) == 'o');
    Records first{0, 1, {}, {}}, rest = first;
    EXPECT(queue.scan(INT64_MIN, 1, first) == 4 && !queue.scan(4, 5, rest));
    EXPECT(first.bytes == std::vector{'b'} && rest.bytes == std::vector{'o'});
    EXPECT(queue.depth().rows == 3);
  }
  EXPECT(disk.records.size() == 2 && disk.records.begin()->second[0] == 'b');
}

void the_queue_is_bounded() {
  Disk disk;
  FakeBacking backing(disk);
  WriteQueue queue(backing, 3 * one(0, 0).size_in_bytes(), true);
  std::unique_lock stall(disk.gate);
  auto producer = std::async(std::launch::async, [&] {
    for (int id = 0; id < 200; ++id) {
      queue.push(one(id, 'a'));
      EXPECT(queue.depth().rows <= 3);
    }
  });
  while (queue.depth().rows < 3) std::this_thread::yield();
  stall.unlock();
  producer.get();
  queue.drain();
  EXPECT(disk.records.size() == 200);
}

void a_failed_write_is_reported_and_retried(bool in_background) {
  Disk disk;
  FakeBacking backing(disk);
  WriteQueue queue(backing, 1, in_background);
  disk.is_full = true;
  queue.push(one(1, 'a'));
  queue.push(one(2, 'b'));  // waits for room until the first has failed
  EXPECT(throws([&] { queue.check(); }) && throws([&] { queue.check(); }));
  EXPECT(read_one(queue, 1) == 'a' && disk.records.empty());
  disk.is_full = false;
  queue.check();
  EXPECT(disk.records.size() == 2 && queue.depth().rows == 0);
}

// The "kernel" counts each id's occurrences in its row's state, while the next batch, which shares
// rows with it, is prefetched.
void training_loses_no_update(int tables, int64_t cache_rows, bool in_background, int64_t size) {
  Disk disk;
  Store store(cache_rows ? std::make_unique<FakeBacking>(disk) : nullptr,
              {3, 0, 2000, in_background});
  for (int t = 0; t < tables; ++t) {
    store.add_table({2, tbegen::Dtype::kFloat32, {8, 8}, std::vector<char>(8)}, {}, cache_rows);
  }
  const int64_t offsets[] = {0, size, 2 * size, 3 * size}, first_bags[] = {0, 1, 2, 3};
  const int64_t features[] = {0, 1 % tables, 2 % tables}, space = 8 * size;
  const std::vector access(tables, Access::kTrain);
  std::mt19937_64 random(cache_rows);
  std::vector<int64_t> ids, next(3 * size);
  const auto request = [&](const std::vector<int64_t>& of) {
    return Request{of.data(), 3 * size, offsets, 3, features, first_bags};
  };
  std::vector model(tables, std::vector<int64_t>(space));
  std::vector<Slot> slots(3 * size);
  for (int step = 0; step < 10'000 / size; ++step) {
    ids = next;
    for (int64_t& id : next) id = random() % space;
    disk.is_unreadable = step % 11 == 10;
    store.prefetch(request(next));
    const auto acquire = [&] { store.acquire(request(ids), access.data(), step, slots.data()); };
    const bool failed = throws(acquire);
    disk.is_unreadable = false;
    if (failed) acquire();
    for (int64_t i = 0; i < 3 * size; ++i) {
      Slab& slab = store.table(features[i / size]).slab();
      EXPECT(slab.id(slots[i]) == ids[i]);
      EXPECT(++*reinterpret_cast<int64_t*>(slab.at(1, slots[i])) ==
             ++model[features[i / size]][ids[i]]);
    }
    store.release();
    int64_t count;
    store.table(0).read(&next[0], 1, 1, reinterpret_cast<char*>(&count), 1);
    EXPECT(count == model[0][next[0]]);
    EXPECT(!cache_rows || store.table(0).stats().resident_rows <= cache_rows);
    if (step % 7 == 6) {
      store.exclusive(0).erase(ids.data(), 5);
      for (int i = 0; i < 5; ++i) model[0][ids[i]] = 0;
    }
  }
  store.flush();
  std::vector<int64_t> all(space), counts(space);
  for (int64_t id = 0; id < space; ++id) all[id] = id;
  size_t rows = 0;
  for (int t = 0; t < tables; ++t) {
    store.table(t).write(all.data(), space, reinterpret_cast<char*>(all.data()), 0, 3);
    store.table(t).read(all.data(), space, 1, reinterpret_cast<char*>(counts.data()), 3);
    EXPECT(counts == model[t] && store.table(t).stats().rows == space);
    store.table(t).read(all.data(), space, 0, reinterpret_cast<char*>(counts.data()), 3);
    EXPECT(counts == all);
    rows += cache_rows ? space : 0;
  }
  store.flush();
  EXPECT(disk.records.size() == rows);
}

// A "device" borrows rows and returns them changed, while a prefetch reads them.
void loans_lose_no_update(int64_t cache_rows, bool in_background) {
  constexpr int64_t kRows = 60, kSpace = 200;
  Disk disk;
  Store store(std::make_unique<FakeBacking>(disk), {3, 0, 2000, in_background});
  store.add_table({2, tbegen::Dtype::kFloat32, {8}, {}}, {}, cache_rows);
  const Access access = Access::kTrain;
  std::vector<int64_t> model(kSpace), box(kRows * kBoxUnit / 8);
  std::vector<Loan> listed(kRows);
  const Loans loans{listed.data(), kRows, reinterpret_cast<char*>(box.data()), box.size() * 8};
  for (int64_t step = 0; step < 150; ++step) {
    for (uint32_t i = 0; i < kRows; ++i) listed[i] = {(step * 37 + i) % kSpace, 0, i, 0, 0};
    store.prefetch(loans);
    store.lend(loans, &access, nullptr, 0);
    store.prefetch(loans);
    for (uint32_t i = 0; i < kRows; ++i) {
      int64_t& value = box[i * kBoxUnit / 8];
      EXPECT((listed[i].place == kNoRecord ? 0 : value) == model[listed[i].id]);
      value = ++model[listed[i].id];
      listed[i].place = i;
    }
    store.take_back(loans);
  }
  store.flush();
  EXPECT(store.table(0).stats().rows == kSpace && disk.records.size() == kSpace);
}

}  // namespace

int main() {
  index_agrees_with_a_map();
  reads_see_stalled_writes_and_closing_drains();
  the_queue_is_bounded();
  for (bool in_background : {false, true}) {
    a_failed_write_is_reported_and_retried(in_background);
    for (int64_t cache_rows : {1, 150}) training_loses_no_update(2, cache_rows, in_background, 40);
    for (int64_t cache_rows : {1, 80}) loans_lose_no_update(cache_rows, in_background);
    training_loses_no_update(3, 700, in_background, 300);
  }
  for (int tables : {1, 3}) training_loses_no_update(tables, 0, false, 5000);
  std::puts("passed");
}
