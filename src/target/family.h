// A card family: the GPUs whose SMs are so alike that one set of cost parameters ranks their tile configurations.
#ifndef TERCEL_TARGET_FAMILY_H
#define TERCEL_TARGET_FAMILY_H

#include <stdbool.h>

#include "target/cost_parameters.h"

// The peak rates that a vendor publishes for one card, for rooflines. The rates of an SM carry over to other cards of
// the family, apart from their clocks; the memory's bandwidth does not.
typedef struct PeakRates {
  const char *card; // NULL where the family has no typical card, and then the rest are 0
  int sm_count;
  double memory_gb_per_s;
  double tensor_tflops; // dense float16 with float32 accumulators
  double fma_tflops;    // float32
} PeakRates;

typedef struct CardFamily {
  const char *name;
  const CostParameters *costs; // NULL unless they have been fitted to the family
  PeakRates peak;
  double gigahertz;       // the typical card's boost clock
  bool doubles_half_sums; // its tensor cores are twice as fast where they sum in float16, as on a GeForce
} CardFamily;

// The family's fitted parameters, or else Hopper's, scaled by the two families' published rates.
const CostParameters *family_costs(const CardFamily *family);
const CardFamily *family_named(const char *name); // or NULL

extern const CardFamily FAMILY_TURING; // also stands in for older cards
extern const CardFamily FAMILY_AMPERE_SERVER, FAMILY_AMPERE, FAMILY_ADA, FAMILY_HOPPER;
extern const CardFamily FAMILY_BLACKWELL_SERVER, FAMILY_BLACKWELL;
extern const CardFamily FAMILY_PORTABLE; // any GPU under Vulkan or WebGPU

#endif
