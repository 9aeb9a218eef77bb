// tercel devices: every provider's devices, or why it has none.
#include <string.h>

#include "commands/commands.h"
#include "report.h"

static void print_matrices(const Json *device) {
  JSON_EACH (form, json_get(device, "matrices")) {
    printf("  %s matrices, %s%.0fx%.0fx%.0f: A %s, B %s, C %s, result %s", json_text(form, "scope"),
           strcmp(json_text(form, "sides"), "exact") ? "multiples of " : "", json_number(form, "m"),
           json_number(form, "n"), json_number(form, "k"), json_text(form, "a"), json_text(form, "b"),
           json_text(form, "c"), json_text(form, "result"));
    if (json_number(form, "threads") > 0) printf(", %.0f threads", json_number(form, "threads"));
    puts(strcmp(json_text(form, "sums"), "plain") ? ", saturating" : "");
  }
  int count = 0;
  JSON_EACH (feature, json_get(device, "nv2_features")) {
    printf("%s%s", count++ ? ", " : "  NV cooperative matrix 2: ", json_text(feature, "name"));
  }
  if (count) putchar('\n');
}

static void print_device(const char *provider, const Json *device) {
  printf("%s %.0f: %s", provider, json_number(device, "index"), json_text(device, "name"));
  if (strcmp(json_text(device, "target"), provider) != 0) printf(", %s", json_text(device, "target"));
  if (json_number(device, "memory_bytes") > 0) {
    printf(", ");
    print_bytes(json_number(device, "memory_bytes"));
  }
  if (*json_text(device, "driver")) printf(", driver %s", json_text(device, "driver"));
  putchar('\n');
  print_matrices(device);
}

static void print_providers(const Json *report) {
  JSON_EACH (provider, json_get(report, "providers")) {
    const char *name = json_text(provider, "name"), *error = json_text(provider, "error");
    if (*error) printf("%s: unavailable: %s\n", name, error);
    JSON_EACH (device, json_get(provider, "devices")) {
      print_device(name, device);
    }
  }
  printf("auto takes %s\n", json_text(report, "auto"));
}

Failure command_devices(const Arguments *arguments) {
  if (arguments->check && arguments->json) return command_devices_check(arguments);
  Report report = {0};
  Failure failure = report_of_devices(&report);
  if (!failure && arguments->json) puts(report.text);
  if (!failure && !arguments->json) print_providers(&report.json);
  report_release(&report);
  return failure || !arguments->check ? failure : command_devices_check(arguments);
}
