// What lies behind a cache: records of a fixed size for each table, by id.
#pragma once

#include <cstdint>
#include <vector>

namespace tbegen::kv {

struct Records {
  int table = 0;
  size_t record_bytes = 0;  // 0 in a write that deletes the ids
  std::vector<int64_t> ids;
  std::vector<char> bytes;

  const char* at(size_t i) const { return bytes.data() + i * record_bytes; }
  size_t size_in_bytes() const { return ids.size() * sizeof(int64_t) + bytes.size(); }

  // Returns the place of the new record.
  char* add(int64_t id) {
    bytes.resize((ids.size() + 1) * record_bytes);
    ids.push_back(id);
    return bytes.data() + bytes.size() - record_bytes;
  }
};

struct Read {
  int table;
  size_t record_bytes;
  size_t count;
  const int64_t* ids;  // ascending
  char* records;
  char* found;  // an id whose flag is set is left out; a record that is read sets its flag
};

// Reads may run on several threads, beside one write. Failures are std::runtime_error.
class Backing {
 public:
  virtual ~Backing() = default;
  virtual void read(const Read& read) = 0;
  // Adds the table's first `count` records from the id `from` on to `page`, in order.
  virtual void scan(int64_t from, size_t count, Records& page) = 0;
  virtual void write(const Records& records) = 0;
  virtual void clear() = 0;
  // Makes all writes durable. Returns a number that grows with each write.
  virtual int64_t sync() = 0;
  virtual int64_t memory_bytes() = 0;
};

}  // namespace tbegen::kv
