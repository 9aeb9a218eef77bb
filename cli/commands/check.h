// tercel run --check: compares a run with the CPU's in fp32, and bisects to the first node whose results differ.
#ifndef TERCEL_CLI_COMMANDS_CHECK_H
#define TERCEL_CLI_COMMANDS_CHECK_H

#include "workload.h"

double error_bound(const char *precision); // on the relative L2 error
// The workload must have run.
Failure check_against_cpu(Workload *workload);

#endif
