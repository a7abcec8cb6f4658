#include "cache/torch/slots.h"

namespace tbegen::cache {
namespace {

constexpr size_t kMostPending = 4;
// The bus needs few warps, so work on the side stream leaves most of the device to the step.
constexpr int kBlocksNow = 8, kBlocksAside = 2;

}  // namespace

Slots::Slots(Call& call, Tensors fields, Tensors keys, const Numbers& queue_lengths) {
  check(
      cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, call.device.index),
      "query the device");
  const size_t count = keys.size(), each = count ? fields.size() / count : 0;
  if (each * count != fields.size() || each > kMaxFields || queue_lengths.size() != count) {
    refuse("each pool needs its keys, its queue's length, and as many fields as the others");
  }
  for (size_t p = 0; p < count; ++p) {
    const int64_t rows = keys[p].numel();
    const auto memory_of = [&](const Tensor& tensor) {
      if (!(device_of(tensor) == call.device) || !tensor.is_contiguous() || !tensor.dim() ||
          tensor.size(0) != rows || rows < 1 || rows > int64_t(INT32_MAX) + 1 ||
          dtype_of(keys[p]) != Dtype::kInt64) {
        refuse("a pool's tensor is ", summary_of(tensor), "; it must have a row for each key");
      }
      tensors_.push_back(tensor);
      return static_cast<char*>(tensor.data_ptr());
    };
    Pool pool{};
    pool.keys = reinterpret_cast<int64_t*>(memory_of(keys[p]));
    pool.slots = uint32_t(rows - 1);
    pool.fields = int(each);
    pool.queue_length = uint32_t(std::clamp<int64_t>(queue_lengths[p], 0, pool.slots));
    for (size_t f = 0; f < each; ++f) {
      const Tensor& field = fields[p * each + f];
      pool.records.fields[f] = memory_of(field);
      pool.bytes[f] = int(field.numel() / rows * field.element_size());
      pool.records.strides[f] = pool.queue.strides[f] = pool.bytes[f];
      pool.queue.fields[f] =
          static_cast<char*>(keep(call, size_t(pool.queue_length) * pool.bytes[f]));
    }
    pool.stamps = static_cast<uint32_t*>(keep(call, rows * sizeof(uint32_t)));
    pool.dirty = static_cast<uint8_t*>(keep(call, rows));
    pool.owners = static_cast<int32_t*>(keep(call, rows * sizeof(int32_t)));
    pool.state = static_cast<PoolState*>(keep(call, sizeof(PoolState)));
    described_.push_back(pool);
    pools_.most_slots = std::max(pools_.most_slots, pool.slots);
    has_queues_ |= pool.queue_length > 0;
  }
  pools_.at = keep(call, described_);
  pools_.turn = static_cast<Turn*>(keep(call, sizeof(Turn)));
  pools_.traffic = static_cast<Traffic*>(keep(call, sizeof(Traffic)));
  pools_.count = int(count);
}

int Slots::blocks() const { return multiprocessors_ * kBlocksNow; }

void* Slots::keep(Call& call, size_t bytes, int fill) {
  tensors_.push_back(allocate_bytes(bytes, call.device));
  check(cudaMemsetAsync(tensors_.back().data_ptr(), fill, bytes, call.stream), "clear the cache");
  return tensors_.back().data_ptr();
}

void Slots::enter(Call& call, bool evicts) {
  // As for any memory, whoever replays a graph orders it with the other streams.
  if (call.is_capturing) return;
  edited_.hold(call.stream);
  if (!evicts) return;
  if (reader_.value_or(call.stream) != call.stream) {
    read_.set(*reader_);
    read_.hold(call.stream);
  }
  reader_ = call.stream;
}

void Slots::leave(Call& call) {
  if (!call.is_capturing) edited_.set(call.stream);
  call.finish();
  retired_.clear();
}

void Slots::move_now(Call& call, const Moves& moves) {
  if (!moves.at) return;
  follow_moves(call);
  // A graph must end with no work left outside it.
  const bool queues = has_queues_ && !call.is_capturing;
  move_records(call.stream, pools_, moves, queues ? Route::kEnqueue : Route::kDirect, blocks());
  if (queues) run_aside(call, moves, Route::kDrain);
}

void Slots::move_aside(Call& call, const Moves& moves) {
  if (call.is_capturing) return move_now(call, moves);
  if (!moves.at) return;
  if (pending_.size() >= kMostPending) follow_moves(call);
  run_aside(call, moves, Route::kDirect);
}

void Slots::run_aside(Call& call, const Moves& moves, Route route) {
  pending_.push_back({call.stream, call.tensors});
  edited_.set(call.stream);
  edited_.hold(mover_.get());
  move_records(mover_.get(), pools_, moves, route, multiprocessors_ * kBlocksAside);
  moved_.set(mover_.get());
}

void Slots::follow_moves(Call& call) {
  if (call.is_capturing) return moved_.hold_replays(call.stream);
  moved_.hold(call.stream);
  // torch reuses freed memory in the order of its own stream, so that stream waits first.
  for (Pending& pending : pending_) {
    moved_.hold(pending.stream);
    retired_.insert(retired_.end(), pending.tensors.begin(), pending.tensors.end());
  }
  pending_.clear();
}

Traffic Slots::traffic(Call& call) {
  enter(call, false);
  follow_moves(call);
  Traffic traffic;
  download(call.stream, &traffic, pools_.traffic, sizeof traffic);
  leave(call);
  return traffic;
}

void download(cudaStream_t stream, void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream),
        "read the cache's counts");
  check(cudaStreamSynchronize(stream), "read the cache's counts");
}

}  // namespace tbegen::cache
