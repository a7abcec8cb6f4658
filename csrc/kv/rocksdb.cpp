// A backing in RocksDB. It is a library of its own, so that nothing else needs RocksDB.
//
// There is no write-ahead log: the cache in front loses its rows in a crash whatever is logged.
#include <rocksdb/cache.h>
#include <rocksdb/db.h>
#include <rocksdb/env.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/table.h>
#include <rocksdb/version.h>

#include <array>
#include <cstring>
#include <memory>
#include <string>

#include "kv/backing.h"
#include "kv/torch/arguments.h"

namespace tbegen::kv {
namespace {

// The table, then the id, in an order of bytes that sorts as the numbers do.
struct Key {
  static constexpr uint64_t kSign = uint64_t(1) << 63;
  std::array<char, 12> bytes;

  Key(uint32_t table, int64_t id) {
    for (int i = 0; i < 4; ++i) bytes[i] = char(table >> (24 - 8 * i));
    for (int i = 0; i < 8; ++i) bytes[4 + i] = char((uint64_t(id) ^ kSign) >> (56 - 8 * i));
  }
  rocksdb::Slice slice() const { return {bytes.data(), bytes.size()}; }

  static int64_t id_of(const rocksdb::Slice& key) {
    uint64_t id = 0;
    for (int i = 0; i < 8; ++i) id = id << 8 | uint8_t(key[4 + i]);
    return int64_t(id ^ kSign);
  }
};

// RocksDB 7.8's own log, as Debian builds it, aborts the process when the disk is full.
struct NoLog : rocksdb::Logger {
  using Logger::Logv;
  void Logv(const char*, va_list) override {}
};

// Half of `memory_bytes` is for writes, and half for blocks, indexes and filters.
rocksdb::Options options_for(size_t memory_bytes, bool direct_io) {
  rocksdb::BlockBasedTableOptions table;
  // The newest that RocksDB 7.8 reads. The defaults change with the release.
  table.format_version = 5;
  table.checksum = rocksdb::kXXH3;
  table.block_cache = rocksdb::NewLRUCache(memory_bytes / 2, 2, false, 0.8);
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  table.index_type = rocksdb::BlockBasedTableOptions::kTwoLevelIndexSearch;
  table.partition_filters = true;
  table.cache_index_and_filter_blocks = true;
  rocksdb::Options options;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  options.compression = rocksdb::kNoCompression;  // trained floats hardly compress
  options.write_buffer_size = memory_bytes / 4;
  options.memtable_prefix_bloom_size_ratio = 0.02;
  options.memtable_whole_key_filtering = true;
  options.level_compaction_dynamic_level_bytes = true;
  options.use_direct_reads = options.use_direct_io_for_flush_and_compaction = direct_io;
  options.max_open_files = 512;
  options.info_log = std::make_shared<NoLog>();
  options.stats_dump_period_sec = 0;
  options.avoid_flush_during_shutdown = true;
  return options;
}

// RocksDB reports a format that it does not know as corruption, and only its words differ.
bool is_too_new(const rocksdb::Status& status) {
  const std::string text = status.ToString();
  return text.find("unsupported format_version") != text.npos ||
         text.find("Unknown Footer version") != text.npos;
}

class RocksBacking : public Backing {
 public:
  RocksBacking(std::string path, rocksdb::Options options, int64_t least_writes)
      : path_(std::move(path)) {
    options.create_if_missing = least_writes < 0;
    if (least_writes >= 0) {
      // RocksDB takes a truncated manifest for an older one, and deletes the files that it lacks.
      require(rocksdb::DB::OpenForReadOnly(options, path_, Opened{db_}), "open");
      if (writes() < least_writes) {
        require(rocksdb::Status::Corruption("it lacks rows that were flushed"), "open");
      }
      db_.reset();
    }
    require(rocksdb::DB::Open(options, path_, Opened{db_}), "open");
    unlogged_.disableWAL = true;
  }

  void read(const Read& read) override {
    std::vector<size_t> places;
    std::vector<Key> keys;
    for (size_t i = 0; i < read.count; ++i) {
      if (read.found[i]) continue;
      places.push_back(i);
      keys.emplace_back(read.table, read.ids[i]);
    }
    std::vector<rocksdb::Slice> slices;
    for (const Key& key : keys) slices.push_back(key.slice());
    constexpr size_t kGroup = 32;  // each value holds its block in memory
    for (size_t first = 0; first < keys.size(); first += kGroup) {
      const size_t count = std::min(kGroup, keys.size() - first);
      rocksdb::PinnableSlice values[kGroup];
      rocksdb::Status statuses[kGroup];
      db_->MultiGet({}, db_->DefaultColumnFamily(), count, &slices[first], values, statuses, true);
      for (size_t i = 0; i < count; ++i) {
        if (statuses[i].IsNotFound()) continue;
        require(statuses[i], "read");
        copy(values[i], read.records + places[first + i] * read.record_bytes, read.record_bytes);
        read.found[places[first + i]] = true;
      }
    }
  }

  void scan(int64_t from, size_t count, Records& page) override {
    const Key end(page.table + 1, INT64_MIN);
    const rocksdb::Slice bound = end.slice();
    rocksdb::ReadOptions options;
    options.fill_cache = false;
    options.iterate_upper_bound = &bound;
    const std::unique_ptr<rocksdb::Iterator> row(db_->NewIterator(options));
    for (row->Seek(Key(page.table, from).slice()); count && row->Valid(); row->Next(), --count) {
      copy(row->value(), page.add(Key::id_of(row->key())), page.record_bytes);
    }
    require(row->status(), "read");
  }

  void write(const Records& records) override {
    rocksdb::WriteBatch batch(records.size_in_bytes() + 16 * records.ids.size());
    for (size_t i = 0; i < records.ids.size(); ++i) {
      const Key key(records.table, records.ids[i]);
      require(records.record_bytes ? batch.Put(key.slice(), {records.at(i), records.record_bytes})
                                   : batch.Delete(key.slice()),
              "write to");
    }
    change([&] { return db_->Write(unlogged_, &batch); });
  }

  void clear() override {
    const Key first(0, INT64_MIN), end(UINT32_MAX, INT64_MIN);
    change([&] {
      return db_->DeleteRange(unlogged_, db_->DefaultColumnFamily(), first.slice(), end.slice());
    });
    sync();
    change([&] { return db_->CompactRange({}, nullptr, nullptr); });
  }

  int64_t sync() override {
    change([&] { return db_->Flush({}); });
    return writes();
  }

  int64_t memory_bytes() override {
    uint64_t written = 0, cached = 0;
    db_->GetIntProperty(rocksdb::DB::Properties::kSizeAllMemTables, &written);
    db_->GetIntProperty(rocksdb::DB::Properties::kBlockCacheUsage, &cached);
    return int64_t(written + cached);
  }

  int64_t writes() const { return int64_t(db_->GetLatestSequenceNumber()); }

 private:
#if ROCKSDB_MAJOR >= 10
  struct Opened {
    std::unique_ptr<rocksdb::DB>& db;
    operator std::unique_ptr<rocksdb::DB>*() { return &db; }
  };
#else
  struct Opened {
    std::unique_ptr<rocksdb::DB>& db;
    rocksdb::DB* raw = nullptr;
    operator rocksdb::DB**() { return &raw; }
    ~Opened() { db.reset(raw); }
  };
#endif

  // After a failure RocksDB refuses every write until it is told to resume.
  template <class F>
  void change(F&& attempt) {
    rocksdb::Status status = attempt();
    if (!status.ok() && has_failed_ && db_->Resume().ok()) status = attempt();
    has_failed_ = !status.ok();
    require(status, "write to",
            "the rows are still in memory, so free some space and call flush(), or save() to "
            "another disk");
  }

  void copy(const rocksdb::Slice& value, char* to, size_t bytes) const {
    if (value.size() != bytes)
      require(rocksdb::Status::Corruption("a row's size is wrong"), "read");
    std::memcpy(to, value.data(), bytes);
  }

  void require(const rocksdb::Status& status, const char* action,
               const char* remedy = "check its disk, its files and their permissions") const {
    if (status.ok()) return;
    if (is_too_new(status)) {
      throw std::runtime_error("the store in " + path_ + " was written by a RocksDB newer than " +
                               rocksdb::GetRocksVersionAsString() +
                               ", which cannot read its format; open it with that RocksDB, and to "
                               "move it, save() there and load() into a new folder here");
    }
    if (status.IsCorruption()) remedy = "it is damaged, so load a checkpoint into a new folder";
    throw std::runtime_error(std::string("cannot ") + action + " the store in " + path_ + ": " +
                             status.ToString().substr(0, 1000) + "; " + remedy);
  }

  const std::string path_;
  std::unique_ptr<rocksdb::DB> db_;
  rocksdb::WriteOptions unlogged_;
  bool has_failed_ = false;
};

// `writes` is what the last `sync` returned, or -1 to create the store. Returns the backing, for a
// store to take over, and the number of writes now.
Numbers open_backing(Tensor folder, int64_t memory_bytes, bool direct_io, int64_t writes) {
  const Items<char> bytes(folder);  // a path need not be UTF-8
  const std::string path(bytes.data, bytes.count);
  auto* backing = new RocksBacking(path.c_str(), options_for(memory_bytes, direct_io), writes);
  return {intptr_t(static_cast<Backing*>(backing)), backing->writes()};
}

const Ops ops{{"open(Tensor folder, int memory_bytes, bool direct_io, int writes) -> int[]",
               TORCH_BOX(&open_backing)}};

}  // namespace
}  // namespace tbegen::kv
