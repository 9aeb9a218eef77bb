// The public calls for what a context has done, and for how long its last run kept the GPU busy.
#include "api/api.h"
#include "runtime/context/context.h"

int64_t tercel_context_counter(const tercel_context *context, tercel_counter counter) {
  const RunCounters *counters = &context->counters;
  switch (counter) {
  case TERCEL_COUNTER_RUNS: return counters->runs;
  case TERCEL_COUNTER_REPLAYS: return counters->replays;
  case TERCEL_COUNTER_RECORDINGS: return counters->recordings;
  case TERCEL_COUNTER_REBINDS: return counters->rebinds;
  case TERCEL_COUNTER_COMPILATIONS: return variant_cache_compilations(context->session->variants);
  case TERCEL_COUNTER_ALLOCATIONS: return counters->allocations;
  case TERCEL_COUNTER_HELD_BYTES: return (int64_t)memory_held_bytes(context);
  }
  return -1;
}

typedef struct KernelSpanArguments {
  Context *context;
  double *microseconds;
} KernelSpanArguments;

static void read_kernel_span(void *arguments) {
  const KernelSpanArguments *call = arguments;
  Context *context = call->context;
  REQUIRE_ARGUMENT(context, "the context");
  REQUIRE_ARGUMENT(call->microseconds, "the place for the result");
  session_require_own(context->session);
  run_advance(context, RUN_WAIT);
  const DeviceOps *ops = context->device->ops;
  if (!ops->kernel_span || !context->outputs.are_ready) return;
  double span = 0;
  for (int i = 0; i < context->dispatch.entries.count; i++) {
    const DispatchEntry *entry = context->dispatch.entries.items[i];
    for (const BoundVariant *bound = entry->variants; bound < entry->variants + entry->variant_count; bound++)
      if (bound->traversal == context->run.traversal && bound->latest && bound->latest->recording)
        span += (double)bound->calls * ops->kernel_span(bound->latest->recording);
  }
  *call->microseconds = span;
}

tercel_error *tercel_context_kernel_span(tercel_context *context, double *microseconds) {
  if (microseconds) *microseconds = -1;
  return api_call(read_kernel_span, &(KernelSpanArguments){context, microseconds});
}
