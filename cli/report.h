// The library's reports, as text and parsed.
#ifndef TERCEL_CLI_REPORT_H
#define TERCEL_CLI_REPORT_H

#include "formats/json.h"

typedef struct Report {
  char *text;
  Json json;
} Report;

// `report` starts as zeros or as an older report. The caller releases it, after a failure too.
Failure report_of_devices(Report *report);
Failure report_of_model(const char *path, Report *report);
Failure report_of_context(tercel_context *context, const char *topic, Report *report);
void report_release(Report *report);

void print_placement(const Json *plan); // provider, device, target and precision, on one line
void print_engine(const Json *engine);
void print_nodes(const Json *kernel);
void print_bytes(double bytes);

#endif
