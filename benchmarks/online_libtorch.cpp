// Runs scheme.pt on Fortran's arrays as FTorch does: wrap them, call forward, and copy the results.
#include <torch/script.h>

static torch::Tensor wrapped(double *data, int columns, int levels, int pitch) {
  if (!levels) return torch::from_blob(data, {columns}, torch::kFloat64);
  return torch::from_blob(data, {columns, levels}, {1, pitch}, torch::kFloat64);
}

extern "C" void with_libtorch(int columns, int pitch, double *t, double *q, double *distance,
                              double *results) {
  static auto model = torch::jit::load("scheme.pt");
  torch::NoGradGuard no_gradients;
  auto found = model.forward({wrapped(t, columns, 30, pitch), wrapped(q, columns, 30, pitch),
                              wrapped(distance, columns, 0, pitch)});
  for (const auto &each : found.toTupleRef().elements()) {
    int levels = each.toTensor().size(1);
    wrapped(results, columns, levels, pitch).copy_(each.toTensor());
    results += levels * pitch;
  }
}
