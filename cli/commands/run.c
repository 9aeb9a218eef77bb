// tercel run: runs a model once, summarises its outputs and writes them.
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "commands/check.h"
#include "commands/commands.h"
#include "formats/npy.h"
#include "output.h"
#include "system.h"
#include "workload.h"

enum { SHOWN_ELEMENTS = 8, LONGEST_STEM = 100 };

static void print_statistics(const tercel_value *value, size_t count) {
  double least = INFINITY, most = -INFINITY, sum = 0;
  size_t largest = 0, not_numbers = 0;
  for (size_t i = 0; i < count; i++) {
    double number = element_get(value, i);
    if (number > most) largest = i;
    least = fmin(least, number);
    most = fmax(most, number);
    sum += number;
    not_numbers += isnan(number) != 0;
  }
  printf("\n  min %.6g, mean %.6g, max %.6g at %zu", least, sum / (double)count, most, largest);
  if (not_numbers) printf(", %zu NaN", not_numbers);
}

static void print_summary(const char *name, const tercel_value *value) {
  char *shape = shape_text(value_shape(value));
  print("%s: %s %s\n", name, tercel_type_name(tercel_value_type(value)), shape);
  free(shape);
  size_t count = element_count(value);
  for (size_t i = 0; i < count && i < SHOWN_ELEMENTS; i++) {
    char *text = element_text(value, i);
    print("%s%s", i ? " " : "  ", text);
    free(text);
  }
  if (count > SHOWN_ELEMENTS) printf(" ...");
  if (count > SHOWN_ELEMENTS && tercel_value_type(value) != TERCEL_STRING) print_statistics(value, count);
  if (count) putchar('\n');
}

// Some file systems ignore letter case.
static bool same_letters(const char *a, const char *b, size_t count) {
  for (size_t i = 0; i < count && (a[i] || b[i]); i++) {
    if (tolower((unsigned char)a[i]) != tolower((unsigned char)b[i])) return false;
  }
  return true;
}

static bool is_windows_device(const char *stem) {
  size_t length = strcspn(stem, ".");
  if (length == 4 && isdigit((unsigned char)stem[3]))
    return same_letters(stem, "com", 3) || same_letters(stem, "lpt", 3);
  return length == 3 && (same_letters(stem, "con", 3) || same_letters(stem, "nul", 3) || same_letters(stem, "aux", 3) ||
                         same_letters(stem, "prn", 3));
}

static bool is_taken(const Names *stems, const char *stem) {
  for (size_t i = 0; i < stems->count; i++) {
    if (same_letters(stems->items[i], stem, SIZE_MAX)) return true;
  }
  return false;
}

// A tensor's name comes from the model, and must not decide where a file goes.
static const char *add_stem(Names *stems, const char *name) {
  char *stem = text_of("%s%.*s", !*name || is_windows_device(name) ? "_" : "", LONGEST_STEM, name);
  for (char *letter = stem; *letter; letter++) {
    if (!isalnum((unsigned char)*letter) && (letter == stem || !strchr(".-", *letter))) *letter = '_';
  }
  while (is_taken(stems, stem)) append(&stem, "_%zu", stems->count);
  stems->items = reallocate(stems->items, stems->count + 1, sizeof *stems->items);
  stems->items[stems->count++] = stem;
  return stem;
}

// An output, or one item of an output that is a sequence.
typedef struct Result {
  char *name, *path; // no path if it is not written
  const tercel_value *value;
} Result;

typedef struct Results {
  const char *folder;
  Names stems;
  Result *items;
  size_t count;
} Results;

// Takes the name.
static void add_result(Results *results, char *name, const tercel_value *value) {
  bool is_written = results->folder && tercel_value_kind(value) == TERCEL_TENSOR;
  char *path = is_written ? text_of("%s/%s.npy", results->folder, add_stem(&results->stems, name)) : NULL;
  results->items = reallocate(results->items, results->count + 1, sizeof *results->items);
  results->items[results->count++] = (Result){name, path, value};
}

static void add_output(Results *results, const char *name, const tercel_value *value) {
  if (tercel_value_kind(value) == TERCEL_TENSOR || !tercel_value_item(value, 0)) {
    add_result(results, text_of("%s", name), value);
    return;
  }
  for (size_t i = 0; tercel_value_item(value, i); i++) {
    char *item_name = text_of("%s.%zu", name, i);
    add_output(results, item_name, tercel_value_item(value, i));
    free(item_name);
  }
}

static void results_release(Results *results) {
  for (size_t i = 0; i < results->count; i++) {
    free(results->items[i].name);
    free(results->items[i].path);
  }
  free(results->items);
  names_release(&results->stems);
}

static Failure show_result(const Result *result) {
  tercel_kind kind = tercel_value_kind(result->value);
  if (kind == TERCEL_TENSOR)
    print_summary(result->name, result->value);
  else
    print("%s: %s\n", result->name, kind == TERCEL_ABSENT ? "absent" : "empty");
  if (!result->path) return NULL;
  TRY(npy_write(result->path, result->value));
  print("  written to %s\n", result->path);
  return NULL;
}

// Every path is checked before any is written, so that a refusal leaves no mix of old and new results.
static Failure show_results(const Workload *workload, const Results *results) {
  if (results->folder) TRY(system_make_folders(results->folder));
  for (size_t i = 0; i < results->count; i++) TRY(workload_check_output(workload, results->items[i].path));
  printf("ran on %s\n", tercel_session_provider(workload->session));
  for (size_t i = 0; i < results->count; i++) TRY(show_result(&results->items[i]));
  return NULL;
}

static Failure run(Workload *workload) {
  TRY(workload_open(workload));
  TRY(checked(tercel_context_run(workload->context)));
  Results results = {.folder = workload->arguments->output_dir};
  const tercel_port *port = NULL;
  for (size_t i = 0; (port = tercel_session_output(workload->session, i)); i++)
    add_output(&results, tercel_port_name(port), tercel_context_output(workload->context, i));
  Failure failure = show_results(workload, &results);
  results_release(&results);
  return failure || !workload->arguments->check ? failure : check_against_cpu(workload);
}

Failure command_run(const Arguments *arguments) { return with_workload(arguments, run); }
