// A benchmark's results as JSON and as text.
#include <math.h>

#include "bench/timing.h"

enum { HISTOGRAM_ROWS = 10, HISTOGRAM_WIDTH = 50 };
static const double NOTABLE_SHARE = 0.25;

void timing_print_json(const Timing *timing, const Workload *workload) {
  static const char *const PLACEMENT[] = {"provider", "device", "driver", "target", "precision"};
  const Json *plan = &workload->plan.json;
  printf("{\"model\": ");
  json_print_text(workload->arguments->operands.items[0]);
  for (size_t i = 0; i < COUNT_OF(PLACEMENT); i++) {
    printf(", \"%s\": ", PLACEMENT[i]);
    json_print_text(json_text(plan, PLACEMENT[i]));
  }
  printf(", \"io\": \"%s\", \"threads\": %.0f, \"runs\": %zu, \"load_ms\": %.3f, \"first_run_ms\": %.3f",
         workload->arguments->io, workload->arguments->threads, timing->count, workload->load_seconds * 1e3,
         timing->first_run_seconds * 1e3);
  for (size_t i = 0; i < PERCENTILE_COUNT; i++)
    printf(", \"%s\": %.3f", PERCENTILES[i].key, percentile(timing->total, PERCENTILES[i].fraction));
  printf(", \"host_p50_us\": %.3f, \"host_p99_us\": %.3f", percentile(timing->host, 0.5),
         percentile(timing->host, 0.99));
  if (timing->device.count) printf(", \"device_p50_us\": %.3f", percentile(timing->device, 0.5));
  printf(", \"compilations\": %.0f, \"spikes\": {", timing->compilations);
  for (int cause = NO_SPIKE + 1; cause < CAUSE_COUNT; cause++)
    printf("%s\"%s\": %zu", cause > NO_SPIKE + 1 ? ", " : "", CAUSES[cause].name, timing->spikes[cause]);
  printf("}, \"runs_per_second\": %.3f, \"kernels\": %.0f, \"weight_bytes\": %.0f, "
         "\"streamed_bytes\": %.0f, \"arena_bytes\": %.0f}\n",
         (double)timing->count / timing->elapsed_seconds, json_number(plan, "kernel_count"),
         json_number(plan, "weight_bytes"), json_number(plan, "streamed_bytes"), json_number(plan, "arena_bytes"));
}

// The rows grow geometrically, so that one slow run does not squeeze the rest into a single row.
static void append_histogram(char **text, Distribution times) {
  double least = fmax(percentile(times, 0), 1e-3), most = percentile(times, 1);
  size_t next = 0;
  for (int row = 1; row <= HISTOGRAM_ROWS && next < times.count; row++) {
    double limit = row == HISTOGRAM_ROWS ? most : least * pow(most / least, (double)row / HISTOGRAM_ROWS);
    size_t count = 0;
    for (; next < times.count && times.sorted[next] <= limit; next++) count++;
    append(text, "  to %10.1f us %7zu ", limit, count);
    for (size_t i = 0; i * times.count < count * HISTOGRAM_WIDTH; i++) append(text, "#");
    append(text, "\n");
  }
}

static void append_spikes(char **text, const Timing *timing) {
  if (timing->spikes[NO_SPIKE] == timing->count) return;
  append(text, "%zu runs took over a quarter longer than the median:\n", timing->count - timing->spikes[NO_SPIKE]);
  for (int cause = NO_SPIKE + 1; cause < CAUSE_COUNT; cause++) {
    if (timing->spikes[cause])
      append(text, "  %7zu %s: %s\n", timing->spikes[cause], CAUSES[cause].name, CAUSES[cause].advice);
  }
}

char *timing_text(const Timing *timing, const Workload *workload) {
  const Json *plan = &workload->plan.json;
  char *text = NULL;
  if (timing->device.count) {
    append(&text, "driver: %s", json_text(plan, "driver"));
    if (*timing->monitor.driver) append(&text, ", NVIDIA %s", timing->monitor.driver);
    if (timing->warm_gpu.megahertz) append(&text, "; clock %u MHz", timing->warm_gpu.megahertz);
    append(&text, "\n");
  }
  append(&text, "load %.1f ms, first run %.1f ms, %.0f kernels\n", workload->load_seconds * 1e3,
         timing->first_run_seconds * 1e3, json_number(plan, "kernel_count"));
  if (json_number(plan, "streamed_bytes"))
    append(&text, "%.1f of %.1f MB of weights stream from the host\n", json_number(plan, "streamed_bytes") / 1e6,
           json_number(plan, "weight_bytes") / 1e6);
  append(&text, "%zu runs with tensors on the %s, %.1f a second\n", timing->count, workload->arguments->io,
         (double)timing->count / timing->elapsed_seconds);
  for (size_t i = 0; i < PERCENTILE_COUNT; i++)
    append(&text, "%s%s %.1f", i ? ", " : "", PERCENTILES[i].label, percentile(timing->total, PERCENTILES[i].fraction));
  append(&text, " us\n");
  if (timing->device.count)
    append(&text, "host, until the work is queued: p50 %.1f, p99 %.1f us; device, in kernels: p50 %.1f us\n",
           percentile(timing->host, 0.5), percentile(timing->host, 0.99), percentile(timing->device, 0.5));
  append_histogram(&text, timing->total);
  append_spikes(&text, timing);
  if (timing->float32_share > NOTABLE_SHARE)
    append(&text,
           "Products in true float32 take %.0f%% of the kernels' time. --precision fp16 or tf32 would take one pass "
           "on tensor cores, if the\n"
           "card has them: usually faster, and less exact. 'tercel run --check' shows by how much.\n",
           100 * timing->float32_share);
  return text;
}
