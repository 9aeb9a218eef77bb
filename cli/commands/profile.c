// tercel profile: the time of each kernel, totals by kernel name, and a trace.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "commands/commands.h"
#include "commands/profile.h"
#include "output.h"
#include "workload.h"

enum { WARMUP_RUNS = 3 };

typedef struct Total {
  const char *name;
  double microseconds, calls, flops, bytes;
  double lost; // NAN where the roofline is unknown
} Total;

typedef struct Totals {
  Total *items;
  size_t count;
} Totals;

static void add_to_totals(Totals *totals, Total kernel) {
  size_t index = 0;
  while (index < totals->count && strcmp(totals->items[index].name, kernel.name) != 0) index++;
  if (index == totals->count) {
    totals->items = reallocate(totals->items, ++totals->count, sizeof *totals->items);
    totals->items[index] = (Total){.name = kernel.name};
  }
  Total *total = &totals->items[index];
  total->microseconds += kernel.microseconds;
  total->calls += kernel.calls;
  total->flops += kernel.flops;
  total->bytes += kernel.bytes;
  total->lost += kernel.lost;
}

static int slowest_first(const void *a, const void *b) {
  double first = ((const Total *)a)->microseconds, second = ((const Total *)b)->microseconds;
  return (first < second) - (first > second);
}

static void print_heading(const char *last) {
  printf("\n%10s %6s %6s %9s %8s %6s %8s  %s\n", "us", "%", "calls", "GFLOP/s", "GB/s", "roof %", "lost us", last);
}

static void print_row(Total row, double all_microseconds) {
  double nanoseconds = fmax(row.microseconds * 1e3, 1);
  printf("%10.1f %6.1f %6.0f %9.1f %8.1f ", row.microseconds, 100 * row.microseconds / fmax(all_microseconds, 1e-3),
         row.calls, row.flops / nanoseconds, row.bytes / nanoseconds);
  if (isnan(row.lost))
    printf("%6s %8s", "-", "-");
  else
    printf("%6.0f %8.1f", 100 - 1e5 * row.lost / nanoseconds, row.lost);
  print("  %s", row.name);
}

// As "float16[1x128x768], float16[768x768]". The caller frees it.
static char *tensors_text(const Json *kernel, bool written) {
  char *text = text_of("%s", "");
  JSON_EACH (buffer, json_get(kernel, "buffers")) {
    if ((json_number(buffer, "written") != 0) != written) continue;
    const Json *shape = json_get(buffer, "shape");
    append(&text, "%s%s[", *text ? ", " : "", json_text(buffer, "type"));
    JSON_EACH (size, shape) append(&text, "%s%.0f", size == shape->items ? "" : "x", size->number);
    append(&text, "]");
  }
  return text;
}

static Total total_of(const Json *kernel) {
  double calls = json_number(kernel, "calls");
  const Json *lost = json_get(kernel, "lost_microseconds");
  return (Total){json_text(kernel, "name"),
                 json_number(kernel, "microseconds"),
                 calls,
                 json_number(kernel, "flops") * calls,
                 json_number(kernel, "bytes") * calls,
                 lost->kind == JSON_NUMBER ? lost->number : NAN};
}

static void print_profile(const Json *profile) {
  double all_microseconds = json_number(profile, "microseconds");
  Totals totals = {0};
  print_placement(profile);
  print_heading("kernel: nodes, in the order of the run");
  JSON_EACH (segment, json_get(profile, "segments")) {
    JSON_EACH (kernel, json_get(segment, "kernels")) {
      Total row = total_of(kernel);
      add_to_totals(&totals, row);
      print_row(row, all_microseconds);
      printf(": ");
      print_nodes(kernel);
      char *inputs = tensors_text(kernel, false), *outputs = tensors_text(kernel, true);
      printf("%63s%s -> %s\n", "", inputs, outputs);
      free(inputs);
      free(outputs);
    }
  }
  if (totals.count) qsort(totals.items, totals.count, sizeof *totals.items, slowest_first);
  print_heading("totals");
  for (size_t i = 0; i < totals.count; i++) {
    print_row(totals.items[i], all_microseconds);
    putchar('\n');
  }
  printf("%10.1f us in %.0f kernels\n", all_microseconds, json_number(profile, "kernel_count"));
  free(totals.items);
}

static void write_event(FileBuffer *file, const Json *kernel, double start) {
  Total total = total_of(kernel);
  double nanoseconds = fmax(total.microseconds * 1e3, 1);
  char *nodes = text_of("%s", ""), *inputs = tensors_text(kernel, false), *outputs = tensors_text(kernel, true);
  JSON_EACH (node, json_get(kernel, "nodes")) append(&nodes, "%s%s", *nodes ? ", " : "", node->text);
  buffer_printf(
      file,
      ",\n{\"ph\": \"X\", \"pid\": 1, \"tid\": 1, \"name\": \"%s\", \"cat\": \"%s\", \"ts\": %.3f, \"dur\": %.3f, "
      "\"args\": {\"calls\": %.0f, \"GFLOP/s\": %.1f, \"GB/s\": %.1f, \"inputs\": \"%s\", \"outputs\": \"%s\", "
      "\"nodes\": ",
      total.name, json_text(kernel, "step"), start, total.microseconds, total.calls, total.flops / nanoseconds,
      total.bytes / nanoseconds, inputs, outputs);
  buffer_json(file, nodes);
  buffer_printf(file, "}}");
  free(nodes);
  free(inputs);
  free(outputs);
}

// The report has durations only, so the kernels are laid end to end.
static Failure write_trace(const char *path, const Json *profile) {
  FileBuffer *file = &(FileBuffer){0};
  buffer_printf(file,
                "{\"traceEvents\": [\n{\"ph\": \"M\", \"pid\": 1, \"name\": \"process_name\", \"args\": {\"name\": ");
  buffer_json(file, json_text(profile, "device"));
  buffer_printf(file, "}}");
  double start = 0;
  JSON_EACH (segment, json_get(profile, "segments")) {
    JSON_EACH (kernel, json_get(segment, "kernels")) {
      write_event(file, kernel, start);
      start += json_number(kernel, "microseconds");
    }
  }
  buffer_printf(file, "\n]}\n");
  return buffer_save(file, path);
}

static Failure profile(Workload *workload) {
  TRY(workload_open(workload));
  TRY(workload_check_output(workload, workload->arguments->trace));
  TRY(workload_check_output(workload, workload->arguments->html));
  TRY(workload_generate_inputs(workload));
  for (int i = 0; i < WARMUP_RUNS; i++) TRY(checked(tercel_context_run(workload->context)));
  TRY(report_of_context(workload->context, "profile", &workload->plan));
  if (workload->arguments->json)
    puts(workload->plan.text);
  else
    print_profile(&workload->plan.json);
  if (workload->arguments->html)
    TRY(profile_write_html(workload->arguments->html, workload->arguments->operands.items[0], &workload->plan.json));
  return workload->arguments->trace ? write_trace(workload->arguments->trace, &workload->plan.json) : NULL;
}

Failure command_profile(const Arguments *arguments) { return with_workload(arguments, profile); }
