// The library's reports, as text and parsed.
#include "report.h"

#include <string.h>

#include "output.h"

static Failure parse_report(tercel_error *error, Report *report) {
  TRY(checked(error));
  return json_parse(report->text, &report->json);
}

Failure report_of_devices(Report *report) {
  report_release(report);
  return parse_report(tercel_report_devices(&report->text), report);
}

Failure report_of_model(const char *path, Report *report) {
  report_release(report);
  return parse_report(tercel_report_model(path, &report->text), report);
}

Failure report_of_context(tercel_context *context, const char *topic, Report *report) {
  report_release(report);
  return parse_report(tercel_report_context(context, topic, &report->text), report);
}

void report_release(Report *report) {
  tercel_report_release(report->text);
  report->text = NULL;
  json_release(&report->json);
}

void print_placement(const Json *plan) {
  const char *provider = json_text(plan, "provider"), *target = json_text(plan, "target");
  print("%s (%s), ", provider, json_text(plan, "device"));
  if (strcmp(provider, target) != 0) printf("%s, ", target);
  printf("%s\n", json_text(plan, "precision"));
}

void print_nodes(const Json *kernel) {
  enum { SHOWN = 6 };
  const Json *nodes = json_get(kernel, "nodes");
  for (size_t i = 0; i < nodes->count && i < SHOWN; i++) print("%s%s", i ? ", " : "", nodes->items[i].text);
  if (nodes->count > SHOWN) printf(" and %zu more", nodes->count - SHOWN);
  putchar('\n');
}

void print_bytes(double bytes) {
  static const char *const UNITS[] = {"bytes", "KiB", "MiB", "GiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < COUNT_OF(UNITS); unit++) bytes /= 1024;
  printf("%.*f %s", unit ? 1 : 0, bytes, UNITS[unit]);
}

static void print_sections(const Json *engine, const char *key, const char *noun) {
  const Json *sections = json_get(engine, key);
  printf("  %.0f %s, ", json_number(sections, "count"), noun);
  print_bytes(json_number(sections, "bytes"));
  putchar('\n');
}

void print_engine(const Json *engine) {
  const char *shapes = json_text(engine, "shapes"), *origin = json_text(engine, "parts_for");
  print("engine of format %.0f, in %s%s%s\n", json_number(engine, "format"), json_text(engine, "precision"),
        *shapes ? ", for the shapes " : "", shapes);
  print_sections(engine, "tensors", "tensors");
  double missing = json_number(engine, "missing_weights");
  if (missing > 0) printf("  %.0f weights are left out; --weights gives them\n", missing);
  print("%s%s\n", *origin ? "device parts for " : "no device parts", origin);
  if (!*origin) return;
  print_sections(engine, "kernels", "kernels");
  print_sections(engine, "packed_weights", "packed weights");
  print_sections(engine, "tuning", "tuning results");
}
