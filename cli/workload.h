// A model opened as the command line says, with its inputs.
#ifndef TERCEL_CLI_WORKLOAD_H
#define TERCEL_CLI_WORKLOAD_H

#include "arguments.h"
#include "feed.h"
#include "report.h"
#include "sizes.h"

typedef struct Workload {
  const Arguments *arguments;
  Report model, plan; // `plan` is for the command's own use
  Sizes sizes;
  tercel_session *session;
  tercel_context *context;
  Feed feed;
  double load_seconds;
} Workload;

// Calls `work` on an empty workload, and releases that afterwards.
Failure with_workload(const Arguments *arguments, Failure (*work)(Workload *workload));

Failure workload_describe(Workload *workload);     // fills `model`
Failure workload_apply_shapes(Workload *workload); // sets the library's option from --shape
Failure workload_open(Workload *workload);         // applies --shape, opens the model and binds each --input
Failure workload_check_output(const Workload *workload, const char *path); // fails if that was read; accepts NULL
Failure workload_generate_inputs(Workload *workload); // generates and binds those that no file gave
// Generates inputs whose shapes are drawn from the ranges of --random. Needs `model`; any thread may call it.
Failure workload_draw_inputs(const Workload *workload, uint64_t *seed, Feed *feed);

#endif
