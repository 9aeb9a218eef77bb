#include "target/named.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "target/nvidia.h"

enum { MOST_SUBGROUPS = 32, MOST_THREADS = 1024 };

static Target portable_target(const char *name, int subgroup_size) {
  Target target = {.is_portable = true,
                   .family = &FAMILY_PORTABLE,
                   TYPICAL_REGISTER_FILE,
                   .subgroup_size = subgroup_size,
                   .max_threads = subgroup_size > 1 ? MIN(MOST_SUBGROUPS * subgroup_size, MOST_THREADS) : MOST_THREADS,
                   .sm_count = 132,
                   .group_shared_bytes = 48 << 10,
                   .sm_shared_bytes = 96 << 10,
                   .sm_threads = 2048,
                   .l2_bytes = 4 << 20,
                   .divides_roughly = true};
  snprintf(target.name, sizeof target.name, "%s", name);
  return target;
}

Target target_named(const char *name) {
  static const char *const PORTABLE[] = {"plain_1", "plain_8", "plain_16", "plain_32", "plain_64", "khr_8",
                                         "khr_16",  "khr_32",  "khr_64",   "nv2_32",   "best_32"};
  if (!strcmp(name, "plain")) name = "plain_32";
  if (!strcmp(name, "khr")) name = "khr_32";
  if (!strcmp(name, "nv2")) name = "best_32";
  for (int i = 0; i < COUNT_OF(PORTABLE); i++) {
    if (strcmp(name, PORTABLE[i]) != 0) continue;
    Target target = portable_target(name, (int)strtol(strchr(name, '_') + 1, NULL, 10));
    if (*name == 'p') return target;
    target.subgroup_coopmat = (CoopmatShape){target.subgroup_size < 32 ? 8 : 16, MIN(target.subgroup_size, 16), 16};
    target.bf16_coopmat = target.subgroup_coopmat;
    target.has_fast_coopmat = true;
    target.int8_coopmat = (CoopmatShape){target.subgroup_coopmat.m, target.subgroup_coopmat.n, 32};
    target.e4m3_coopmat = target.e5m2_coopmat = target.int8_coopmat;
    if (*name == 'k') return target;
    target.workgroup_coopmat[0] = (CoopmatShape){32, 16, 16};
    target.workgroup_coopmat[1] = (CoopmatShape){32, 32, 16};
    target.forces_workgroup_coopmat = *name == 'n';
    target.has_fragments = *name == 'b';
    return target;
  }
  return nvidia_target_named(name);
}
