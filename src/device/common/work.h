// How much a step computes at given sizes.
#ifndef TERCEL_DEVICE_COMMON_WORK_H
#define TERCEL_DEVICE_COMMON_WORK_H

#include "plan/plan.h"

double body_points(const Body *body, const int64_t *sizes);
double step_flops(const Step *step, const int64_t *sizes);

#endif
