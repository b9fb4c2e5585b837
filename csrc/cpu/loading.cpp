#include "cpu/loading.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>
#include <tuple>

#include "checks.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"

namespace qrepack::cpu {
namespace {

constexpr Index kTensorBand = 256 << 10;    // In bytes. Its new pages are still in the cache when they are filled.
constexpr Index kWeightBand = 64;           // In rows of bytes. It is a whole number of tinygemm_cpu's blocks.
constexpr Index kFloatsAtOnce = 256 << 10;  // In bytes. They fit the second level of the cache.
constexpr Index kDiskAhead = 64 << 20;
constexpr Index kBandsToShow = 4;  // A watcher's call has a cost, which this many bands share.

// Some bytes of a tensor, or some rows of bytes of a weight's plain codes.
struct Band {
  const TensorRead* tensor;
  const WeightRead* weight;
  Rows rows;

  FilePlace start() const { return tensor ? tensor->from : weight->from; }
};

bool is_plain(const WeightRead& weight) { return weight.codes.packing.layout == Layout::kPlain; }
Index parts_of(const WeightRead& weight) { return 8 / weight.codes.packing.bits; }
Index byte_rows_of(const WeightRead& weight) { return weight.shape.n / parts_of(weight); }
Index scale_bytes_of(const WeightRead& weight) { return weight.shape.n * weight.groups * size_of(weight.type); }
Packing plain_packing_of(const WeightRead& weight) {
  return {Layout::kPlain, weight.codes.packing.bits, weight.codes.packing.type, 0, false, 0};
}

void check_weight(const WeightRead& weight) {
  const Packing& packing = weight.codes.packing;
  check_groups(weight.shape, weight.groups);
  check_codes("codes", weight.codes, weight.shape);
  require(weight.shape.n > 0 && weight.shape.k > 0, "a weight must have values");
  if (is_plain(weight)) {
    require(!weight.scale_from, "a plain weight that is stored so is read as tensors");
    check_multiple(weight.shape.n, parts_of(weight), "rows");
  } else {
    require(packing.layout == Layout::kTinyGemmCpu && size_of(weight.type) == 2,
            "a read repacks to tinygemm_cpu, with 2-byte scales");
    check_multiple(weight.shape.n, 2 * packing.block_rows, "rows");
  }
  check_buffer("scale", weight.scale, scale_bytes_of(weight) * (is_plain(weight) ? 1 : 2));
  check_buffer("shift", weight.shift, packing.bits < 8 ? scale_bytes_of(weight) : 0);
}

// Calls visit(place, bytes) for each stretch of the file that a band reads.
template <class Visit>
void for_each_stretch(const Band& band, Visit visit) {
  if (band.tensor) return visit(band.start().after(band.rows.first), band.rows.count);
  const WeightRead& weight = *band.weight;
  const Index row_bytes = weight.shape.k * (weight.scale_from ? 1 : size_of(weight.type));
  for (Index part = 0; part < (weight.scale_from ? 1 : parts_of(weight)); ++part) {
    visit(weight.from.after((part * byte_rows_of(weight) + band.rows.first) * row_bytes), band.rows.count * row_bytes);
  }
}

bool all_finite(FloatType type, const Byte* values, Index count) {
  bool holds = true;
  visit_float_type(type, [&](auto tag) {
    using T = decltype(tag);
    for (Index i = 0; i < count; ++i) holds &= T::widen(load_element<typename T::Bits>(values, i)) * 0 == 0;
  });
  return holds;
}

// One thread's memory for a band. It grows, and is never cleared.
class Scratch {
 public:
  Byte* of(Index bytes) {
    if (bytes > bytes_) memory_.reset(new Byte[bytes + kLine]), bytes_ = bytes;
    return memory_.get() + (kLine - reinterpret_cast<std::uintptr_t>(memory_.get()) % kLine);
  }

 private:
  static constexpr Index kLine = 64;
  std::unique_ptr<Byte[]> memory_;
  Index bytes_ = -1;
};

// Shows a tensor to its watcher in order, though its bands may be read out of order. No thread waits for another's
// band.
class Showing {
 public:
  Showing(Buffer tensor, const std::function<void(Buffer)>& watcher)
      : tensor_(tensor), watcher_(watcher), is_read_(ceil_div(tensor.bytes, kTensorBand)) {}

  void add(Index first_byte) {
    std::unique_lock<std::mutex> lock(mutex_);
    is_read_[first_byte / kTensorBand] = true;
    if (is_showing_) return;  // The thread that is showing will find this band.
    is_showing_ = true;
    for (Index end; (end = end_of_next_stretch()) > shown_; shown_ = end) {
      const Index first = shown_ * kTensorBand;
      lock.unlock();
      watcher_({tensor_.data + first, lesser(end * kTensorBand, tensor_.bytes) - first});
      lock.lock();
    }
    is_showing_ = false;
  }

 private:
  Index end_of_next_stretch() const {
    const Index count = Index(is_read_.size());
    Index end = shown_;
    while (end < count && is_read_[end]) ++end;
    return end == count || end - shown_ >= kBandsToShow ? end : shown_;
  }

  const Buffer tensor_;
  const std::function<void(Buffer)>& watcher_;
  std::vector<bool> is_read_;
  Index shown_ = 0;
  bool is_showing_ = false;
  std::mutex mutex_;
};

class Batch {
 public:
  Batch(const std::vector<TensorRead>& tensors, const std::vector<WeightRead>& weights, const Launch& launch,
        const Watchers& watchers)
      : weights_(weights), threads_(launch.threads), alone_{launch.kernels, 1, 0, 0}, plain_scales_(weights.size()) {
    for (const auto& [index, watcher] : watchers) showings_.try_emplace(&tensors[index], tensors[index].to, watcher);
    for (const TensorRead& tensor : tensors) cut({&tensor, nullptr, {}}, tensor.to.bytes, kTensorBand);
    for (size_t i = 0; i < weights.size(); ++i) {
      const WeightRead& weight = weights[i];
      cut({nullptr, &weight, {}}, byte_rows_of(weight), kWeightBand);
      if (!is_plain(weight) && !weight.scale_from) plain_scales_[i].reset(new Byte[scale_bytes_of(weight)]);
    }
    // In the order of the file, which is the disk's fastest.
    std::stable_sort(bands_.begin(), bands_.end(), [](const Band& a, const Band& b) {
      return std::make_tuple(a.start().file, a.start().offset) < std::make_tuple(b.start().file, b.start().offset);
    });
  }

  ReadOutcome run() {
    share_out(Index(bands_.size()), [&](Index index, Worker& worker) { fill(index, worker); });
    share_out(Index(weights_.size()), [&](Index index, Worker& worker) { finish(index, worker); });
    if (is_out_of_memory_) throw std::bad_alloc();
    return outcome_;
  }

 private:
  struct Worker {
    Scratch codes, floats, scales;
  };

  void cut(Band band, Index total, Index step) {
    for (Index first = 0; first < total; first += step) {
      band.rows = {first, lesser(step, total - first)};
      bands_.push_back(band);
      for_each_stretch(band, [&](FilePlace, Index bytes) { bytes_ += bytes; });
    }
  }

  // Each thread takes the next task that is left, since the time to back a page can differ a hundredfold.
  template <class Task>
  void share_out(Index count, Task task) {
    std::atomic<Index> next{0};
    parallel_for(count, bytes_, threads_, [&](Index, Index) {
      try {
        Worker worker;
        for (Index index; !has_failed_ && (index = next++) < count;) task(index, worker);
      } catch (const std::bad_alloc&) {  // An exception must not leave a thread.
        is_out_of_memory_ = has_failed_ = true;
      }
    });
  }

  bool read(FilePlace place, Buffer buffer, Index band) {
    if (read_if_cached(place, buffer)) return true;
    announce_after(band);
    const int error = read_at(place, buffer);
    if (error != 0 && !has_failed_.exchange(true)) outcome_.failed_file = place.file, outcome_.error = error;
    return error == 0;
  }

  // Keeps the disk busy with the bands that come next, while this thread works on its own.
  void announce_after(Index band) {
    const std::unique_lock<std::mutex> lock(announcing_, std::try_to_lock);
    if (!lock) return;
    const Index count = Index(bands_.size()), end = lesser(count, band + ceil_div(kDiskAhead * count, bytes_));
    for (announced_ = std::max(announced_, band); announced_ < end; ++announced_)
      for_each_stretch(bands_[announced_], start_reading);
  }

  void fill(Index index, Worker& worker) {
    const Band& band = bands_[index];
    if (band.tensor) {
      const Buffer to = {band.tensor->to.data + band.rows.first, band.rows.count};
      prefault(to, 1);
      if (!read(band.start().after(band.rows.first), to, index)) return;
      const auto showing = showings_.find(band.tensor);
      if (showing != showings_.end()) showing->second.add(band.rows.first);
      return;
    }
    const WeightRead& weight = *band.weight;
    const Index k = weight.shape.k, bytes = band.rows.count * k;
    Byte* const target = weight.codes.buffer.data;
    if (is_plain(weight)) {
      prefault({target + band.rows.first * k, bytes}, 1);
      quantize_band(index, target + band.rows.first * k, worker);
      return;
    }
    Byte* const codes = worker.codes.of(bytes);
    for (const Index row : {band.rows.first, band.rows.first + byte_rows_of(weight)})
      prefault({target + row * k / 2, bytes / 2}, 1);
    if (weight.scale_from ? read(weight.from.after(band.rows.first * k), {codes, bytes}, index)
                          : quantize_band(index, codes, worker)) {
      alone_.kernels->repack({codes, plain_packing_of(weight), target, weight.codes.packing, weight.shape, band.rows},
                             alone_);
    }
  }

  // A few rows of each part that the bytes stack make a small weight of their own, which the kernel quantizes.
  bool quantize_band(Index index, Byte* codes, Worker& worker) {
    const WeightRead& weight = *bands_[index].weight;
    const Rows band = bands_[index].rows;
    const Index parts = parts_of(weight), k = weight.shape.k;
    const Index row_bytes = k * size_of(weight.type), side_bytes = weight.groups * size_of(weight.type);
    const Index step = lesser(band.count, ceil_div(kFloatsAtOnce, parts * row_bytes));
    Byte* const floats = worker.floats.of(step * parts * row_bytes);
    Byte* const scales = worker.scales.of(2 * step * parts * side_bytes);
    Byte* const shifts = parts > 1 ? scales + step * parts * side_bytes : nullptr;
    for (Index done = 0; done < band.count; done += step) {
      const Index rows = lesser(step, band.count - done);
      const auto row_of = [&](Index part) { return part * byte_rows_of(weight) + band.first + done; };
      for (Index part = 0; part < parts; ++part) {
        if (!read(weight.from.after(row_of(part) * row_bytes), {floats + part * rows * row_bytes, rows * row_bytes},
                  index))
          return false;
      }
      const Packing& packing = weight.codes.packing;
      const Shape grouped = {parts * rows * weight.groups, k / weight.groups};
      alone_.kernels->quantize(
          {floats, weight.type, codes + done * k, packing.type, packing.bits, scales, shifts, grouped}, alone_);
      for (Index part = 0, size = rows * side_bytes; part < parts; ++part) {
        std::memcpy(plain_scales_of(weight) + row_of(part) * side_bytes, scales + part * size, size);
        if (shifts) std::memcpy(weight.shift.data + row_of(part) * side_bytes, shifts + part * size, size);
      }
    }
    return true;
  }

  Byte* plain_scales_of(const WeightRead& weight) const {
    return is_plain(weight) ? weight.scale.data : plain_scales_[&weight - weights_.data()].get();
  }

  // Checks a weight's new scales, and gives them the form of its layout. All its bands are done by now.
  void finish(Index index, Worker& worker) {
    const WeightRead& weight = weights_[index];
    const Index bytes = scale_bytes_of(weight);
    const Buffer scales = {weight.scale_from ? worker.scales.of(bytes) : plain_scales_of(weight), bytes};
    if (weight.scale_from) {
      if (!read(*weight.scale_from, scales, Index(bands_.size()))) return;
    } else if (!all_finite(weight.type, scales.data, weight.shape.n * weight.groups)) {
      const std::lock_guard<std::mutex> lock(reporting_);
      outcome_.not_finite.push_back(index);
    }
    if (is_plain(weight)) return;
    prefault(weight.scale, 1);
    const ScaleOrder plain = Plain::scale_order(weight.shape.n, weight.groups),
                     pairs = ScaleOrder::pairs(weight.shape.n);
    alone_.kernels->convert_scales({{scales.data, plain},
                                    {weight.shift.data, plain},
                                    {weight.scale.data, pairs},
                                    {nullptr, pairs},
                                    weight.type,
                                    weight.shape.n,
                                    weight.groups},
                                   alone_);
  }

  const std::vector<WeightRead>& weights_;
  const int threads_;
  const Launch alone_;                                 // Each band is the work of one thread.
  std::vector<std::unique_ptr<Byte[]>> plain_scales_;  // Of the weights that are quantized to tinygemm_cpu.
  std::vector<Band> bands_;
  std::map<const TensorRead*, Showing> showings_;
  Index bytes_ = 0, announced_ = 0;
  std::atomic<bool> has_failed_{false}, is_out_of_memory_{false};
  std::mutex announcing_, reporting_;
  ReadOutcome outcome_ = {};
};

}  // namespace

ReadOutcome read_batch(const std::vector<TensorRead>& tensors, const std::vector<WeightRead>& weights,
                       const Launch& launch, const Watchers& watchers) {
  require(launch.is_on_cpu() && launch.threads >= 1, "files are read by at least one thread of the CPU");
  for (const TensorRead& tensor : tensors) {
    require(tensor.to.bytes >= 0, "a tensor cannot have a negative size", tensor.to.bytes);
    check_buffer("a tensor", tensor.to, tensor.to.bytes);
  }
  for (const WeightRead& weight : weights) check_weight(weight);
  for (const auto& [index, watcher] : watchers)
    require(index >= 0 && index < Index(tensors.size()), "a watcher must have a tensor", index);
  return Batch(tensors, weights, launch, watchers).run();
}

}  // namespace qrepack::cpu
