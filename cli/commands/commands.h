// The commands. Each but `test` and `devices` has exactly one operand, the model.
#ifndef TERCEL_CLI_COMMANDS_COMMANDS_H
#define TERCEL_CLI_COMMANDS_COMMANDS_H

#include "arguments.h"

// A failure with empty text sets the exit status alone.
Failure command_run(const Arguments *arguments);
Failure command_test(const Arguments *arguments);
Failure command_bench(const Arguments *arguments);
Failure command_bench_operator(const Arguments *arguments); // has --op in place of a model
Failure command_profile(const Arguments *arguments);
Failure command_compile(const Arguments *arguments);
Failure command_inspect(const Arguments *arguments);
Failure command_devices(const Arguments *arguments);
Failure command_devices_check(const Arguments *arguments); // follows the list, with --check

#endif
