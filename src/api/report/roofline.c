// A kernel's roofline: the longer of the times that its operations and its bytes take at the device's peak rates.
#include <math.h>

#include "api/report/report.h"

// The best rate that the precision allows, whichever instructions the kernel took, so that a poor choice counts as
// lost.
static double peak_tflops(const PeakRates *peak, Precision precision, DType operand) {
  if (operand == DT_NONE) return peak->fma_tflops / 2; // The published rate counts an FMA as two operations.
  if (dtype_size(operand) == 1) return 2 * peak->tensor_tflops;
  if (dtype_is_half(operand)) return peak->tensor_tflops;
  // tf32 runs at half the rate of float16, and float32's accuracy takes at least three passes of it.
  return fmax(peak->fma_tflops, peak->tensor_tflops / (precision == PRECISION_FP32 ? 3 : 2));
}

// Attention takes an exponential for each score. With narrow heads those take longer than the products do.
static double exponential_microseconds(const Device *device, const Step *step, double flops) {
  enum { SPECIAL_FUNCTIONS_PER_CYCLE = 16 }; // of an SM
  if (step->kind != STEP_ATTENTION) return 0;
  double scores = flops / (2 * (double)(dim_hint(step->attention.head_dim) + dim_hint(step->attention.value_dim)));
  return scores / (1e3 * SPECIAL_FUNCTIONS_PER_CYCLE * device->peak.sm_count * device->target.family->gigahertz);
}

void report_roofline(Json *json, const Device *device, const Plan *plan, const Step *step, Work work,
                     double microseconds) {
  const PeakRates *peak = &device->peak;
  if (peak->memory_gb_per_s <= 0) return;
  double computing = work.flops / (1e6 * peak_tflops(peak, plan->precision, step_operand_type(step)));
  computing = fmax(computing, exponential_microseconds(device, step, work.flops));
  double moving = work.bytes / (1e3 * peak->memory_gb_per_s), least = fmax(computing, moving);
  json_string(json, "bound", computing > moving ? "compute" : "memory");
  json_decimal(json, "roofline_share", least / fmax(microseconds, 1e-3));
  json_decimal(json, "lost_microseconds", fmax(microseconds - least, 0));
}
