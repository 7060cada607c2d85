// A library of custom operators for PyTorch. `profiled::same` returns its argument.
#include <torch/csrc/stable/library.h>

static void same(StableIValue*, uint64_t, uint64_t) {}

STABLE_TORCH_LIBRARY(profiled, m) { m.def("same(Tensor self) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(profiled, CPU, m) { m.impl("same", &same); }
