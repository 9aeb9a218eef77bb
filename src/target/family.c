// The record of each card family. `tools/refit_costs.py --write` gives a family parameters of its own in costs/, and
// points its record at them.
#include "target/family.h"

#include <string.h>

#include "base/spin_lock.h"

extern const CostParameters BASELINE_COSTS;

enum { MMA_FLOPS = 2 * 16 * 8 * 16, TENSOR_CORES = 4 }; // of one mma.sync on halves, and of an SM

const CardFamily FAMILY_TURING = {"turing", NULL, {"T4", 40, 320, 65, 8.1}, 1.59, true};
const CardFamily FAMILY_AMPERE_SERVER = {"ampere_server", NULL, {"A100 80GB SXM", 108, 2039, 312, 19.5}, 1.41, false};
const CardFamily FAMILY_AMPERE = {"ampere", NULL, {"RTX 3080", 68, 760, 59.5, 29.8}, 1.71, true};
const CardFamily FAMILY_ADA = {"ada", NULL, {"RTX 4080", 76, 717, 97.5, 48.7}, 2.51, true};
const CardFamily FAMILY_HOPPER = {"hopper", &BASELINE_COSTS, {"H100 SXM", 132, 3350, 989, 67}, 1.98, false};
const CardFamily FAMILY_BLACKWELL_SERVER = {"blackwell_server", NULL, {"B200", 148, 8000, 2250, 75}, 1.98, false};
const CardFamily FAMILY_BLACKWELL = {"blackwell", NULL, {"RTX 5080", 84, 960, 112.6, 56.3}, 2.62, true};
const CardFamily FAMILY_PORTABLE = {"portable", &BASELINE_COSTS, {NULL, 0, 0, 0, 0}, 0, false};

static const CardFamily *const FAMILIES[] = {&FAMILY_TURING,    &FAMILY_AMPERE_SERVER, &FAMILY_AMPERE,
                                             &FAMILY_ADA,       &FAMILY_HOPPER,        &FAMILY_BLACKWELL_SERVER,
                                             &FAMILY_BLACKWELL, &FAMILY_PORTABLE};

const CardFamily *family_named(const char *name) {
  for (int i = 0; i < COUNT_OF(FAMILIES); i++)
    if (!strcmp(name, FAMILIES[i]->name)) return FAMILIES[i];
  return NULL;
}

static void scale(double *const *parameters, double factor) {
  for (; *parameters; parameters++) **parameters *= factor;
}

#define SCALE(factor, ...) scale((double *const[]){__VA_ARGS__, NULL}, factor)

// Times on the tensor cores and on FMA follow an SM's peak rates, and the SM's other work follows its clock. Latencies
// and the costs of launching stay as they are.
static CostParameters scaled_costs(const CardFamily *family) {
  const PeakRates *own = &family->peak, *fitted = &FAMILY_HOPPER.peak;
  double sms = (double)own->sm_count / fitted->sm_count, cycle = FAMILY_HOPPER.gigahertz / family->gigahertz;
  // mma.sync reaches about half of Hopper's published rate, and cannot do more in a cycle on any later card.
  double tensor = MAX(fitted->tensor_tflops / 2 / own->tensor_tflops * sms, cycle);
  CostParameters c = *FAMILY_HOPPER.costs;
  SCALE(tensor, &c.gemm.mma_element_ns, &c.gemm.split_mma_element_ns, &c.gemm.halves_mma_element_ns,
        &c.conv_halo.mma_ns);
  SCALE(fitted->fma_tflops / own->fma_tflops * sms, &c.gemm.fma_element_ns, &c.conv_direct.fma_ns);
  SCALE(cycle, &c.gemm.mma_shared_row_ns, &c.gemm.fma_shared_row_ns, &c.gemm.split_register_row_ns,
        &c.gemm.halves_register_row_ns, &c.gemm.dequant_column_ns, &c.gemm.barrier_ns, &c.gemm.load_issue_byte_ns,
        &c.gemm.epilogue_op_ns, &c.gemm.sliced_k_element_ns, &c.conv_direct.pixel_ns, &c.conv_direct.weight_ns,
        &c.conv_direct.epilogue_op_ns, &c.conv_direct.load_byte_ns, &c.conv_halo.fragment_load_ns, &c.attention.mma_ns,
        &c.attention.softmax_key_ns, &c.attention.softmax_row_ns, &c.attention.bias_key_ns,
        &c.attention.staged_bias_key_ns, &c.attention.copy_ns, &c.attention.shared_read_ns, &c.attention.barrier_ns);
  MmaSyncCosts *m = &c.mma_sync;
  m->peak_mma_ns = MAX(m->peak_mma_ns * cycle, MMA_FLOPS * TENSOR_CORES * own->sm_count / (1000 * own->tensor_tflops));
  SCALE(cycle, &m->mma_ns, &m->fragment_ns, &m->copy_ns, &m->window_row_ns, &m->window_tap_ns, &m->halo_copy_ns,
        &m->halo_narrow_copy_ns, &m->dequant_column_ns, &m->split_row_ns, &m->split_sum_ns, &m->split_wait_ns,
        &m->iteration_ns, &m->barrier_warp_ns, &m->step_ns, &m->plain_step_ns, &m->copy_stall_ns, &m->set_up_ns,
        &m->epilogue_op_ns, &m->sliced_k_element_ns);
  SCALE(1 / cycle, &c.gemm.tma_bytes_per_ns, &m->sm_bytes_per_ns);
  // No rate is published for L2, so it is taken to follow the memory's, as far as the clock allows.
  double loading = MAX(fitted->memory_gb_per_s / own->memory_gb_per_s * sms, cycle);
  SCALE(1 / loading, &c.gemm.l2_bytes_per_ns, &c.gemm.split_k_bytes_per_ns, &c.attention.bytes_per_ns);
  m->l2_bytes_per_ns = c.gemm.l2_bytes_per_ns; // L2 seldom bounds mma.sync on Hopper, so its own fit says little
  SCALE(loading, &c.conv_halo.load_byte_ns, &c.conv_halo.narrow_load_byte_ns);
  return c;
}

const CostParameters *family_costs(const CardFamily *family) {
  static CostParameters derived[COUNT_OF(FAMILIES)];
  static atomic_bool is_derived[COUNT_OF(FAMILIES)];
  static SpinLock lock;
  if (family->costs) return family->costs;
  int i = 0;
  while (i < COUNT_OF(FAMILIES) - 1 && FAMILIES[i] != family) i++;
  if (!is_derived[i]) {
    spin_lock(&lock);
    if (!is_derived[i]) derived[i] = scaled_costs(family);
    is_derived[i] = true;
    spin_unlock(&lock);
  }
  return &derived[i];
}
