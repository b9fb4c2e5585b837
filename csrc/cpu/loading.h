// Note [Loading in one pass]
// A batch of tensors is cut into bands, and each thread takes the next band that is left. What the model keeps as it is
// goes straight into its final memory. Any other band is read into a buffer that stays in the thread's cache, and is
// repacked or quantized from there. So no copy of a whole weight is ever staged.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "cpu/files.h"

namespace qrepack::cpu {

struct TensorRead {
  FilePlace from;
  Buffer to;
};

// A weight that is stored plain and becomes tinygemm_cpu, or that is stored as floats and becomes either.
struct WeightRead {
  FilePlace from;                       // Its codes, or its floats.
  std::optional<FilePlace> scale_from;  // Its plain scales. Without them it is quantized.
  Stored codes;
  Buffer scale;  // As the layout of the codes has them.
  Buffer shift;  // The plain shifts. Stored ones must be among the batch's tensors.
  FloatType type;
  Shape shape;
  Index groups;
};

struct ReadOutcome {
  std::intptr_t failed_file;
  int error;                      // That of `read_at`.
  std::vector<Index> not_finite;  // The weights that were quantized to a scale which is NaN or infinite.
};

// A watcher is shown a tensor's bytes in their order, a stretch at a time, while they are still in the cache. It runs
// on any of the threads, but on one at a time, and must not throw. Each is listed under the index of its tensor.
using Watchers = std::map<Index, std::function<void(Buffer)>>;

// A weight's rows must fill whole bytes, and for tinygemm_cpu each half of them whole blocks.
ReadOutcome read_batch(const std::vector<TensorRead>& tensors, const std::vector<WeightRead>& weights,
                       const Launch& launch, const Watchers& watchers = {});

}  // namespace qrepack::cpu
