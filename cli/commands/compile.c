// tercel compile: writes a model as an engine.
#include "commands/commands.h"
#include "output.h"
#include "progress.h"
#include "system.h"
#include "workload.h"

static Failure compile(Workload *workload) {
  const Arguments *arguments = workload->arguments;
  if (!arguments->output) return text_of("compile needs -o FILE.tercel");
  if (arguments->weightless) TRY(checked(tercel_options_set(arguments->options, "weightless", "on")));
  if (arguments->portable) TRY(checked(tercel_options_set(arguments->options, "device_parts", "off")));
  TRY(workload_apply_shapes(workload));
  TRY(progress_begin(arguments->options));
  Failure failure = checked(tercel_compile(arguments->operands.items[0], arguments->options, arguments->output));
  progress_end(arguments->options);
  TRY(failure);
  if (system_is_stream(arguments->output)) return NULL;
  TRY(report_of_model(arguments->output, &workload->model));
  print("wrote %s\n", arguments->output);
  print_engine(json_get(&workload->model.json, "engine"));
  return NULL;
}

Failure command_compile(const Arguments *arguments) { return with_workload(arguments, compile); }
