// The record of each card family. `tools/refit_costs.py --write` gives a family parameters of its own in costs/, and
// points its record at them.
#include "target/family.h"

#include <stddef.h>

extern const CostParameters BASELINE_COSTS;

const CardFamily FAMILY_TURING = {"turing", &BASELINE_COSTS, {"T4", 40, 320, 65, 8.1}};
const CardFamily FAMILY_AMPERE_SERVER = {"ampere_server", &BASELINE_COSTS, {"A100 80GB SXM", 108, 2039, 312, 19.5}};
const CardFamily FAMILY_AMPERE = {"ampere", &BASELINE_COSTS, {"RTX 3080", 68, 760, 59.5, 29.8}};
const CardFamily FAMILY_ADA = {"ada", &BASELINE_COSTS, {"RTX 4080", 76, 717, 97.5, 48.7}};
const CardFamily FAMILY_HOPPER = {"hopper", &BASELINE_COSTS, {"H100 SXM", 132, 3350, 989, 67}};
const CardFamily FAMILY_BLACKWELL_SERVER = {"blackwell_server", &BASELINE_COSTS, {"B200", 148, 8000, 2250, 75}};
const CardFamily FAMILY_BLACKWELL = {"blackwell", &BASELINE_COSTS, {"RTX 5080", 84, 960, 112.6, 56.3}};
const CardFamily FAMILY_PORTABLE = {"portable", &BASELINE_COSTS, {NULL, 0, 0, 0, 0}};
