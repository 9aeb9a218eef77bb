// tercel test: checks cases in ONNX's test layout.
#include <stdlib.h>
#include <string.h>

#include "commands/commands.h"
#include "compare.h"
#include "feed.h"
#include "formats/json.h"
#include "output.h"
#include "system.h"

enum { MAX_FOLDER_DEPTH = 8 };

typedef struct Case {
  const char *folder;
  Tolerance tolerance;
  tercel_session *session;
  tercel_context *context;
  double worst_l2;
} Case;

typedef struct CaseCounts {
  size_t passed, failed;
  tercel_session *last_session; // keeps the device open, which takes far longer than a small case
} CaseCounts;

static bool is_data_set(const char *name) { return starts_with(name, "test_data_set"); }

static Failure read_tolerance(const Json *json, const char *key, double *tolerance) {
  const Json *given = json_get(json, key);
  if (given->kind == JSON_NULL) return NULL;
  if (given->kind != JSON_NUMBER || !(given->number >= 0))
    return text_of("%s must be a number of 0 or more, without quotes", key);
  *tolerance = given->number;
  return NULL;
}

static Failure read_tolerances(const char *path, Tolerance *tolerance) {
  uint8_t *text = NULL;
  size_t size = 0;
  TRY(read_file(path, &text, &size));
  Json json = {0};
  Failure failure = memchr(text, 0, size) ? text_of("it is UTF-16 or not text: save it as UTF-8")
                                          : json_parse((const char *)text, &json);
  if (!failure) failure = read_tolerance(&json, "rtol", &tolerance->relative);
  if (!failure) failure = read_tolerance(&json, "atol", &tolerance->absolute);
  json_release(&json);
  free(text);
  return about(path, failure);
}

static Failure choose_tolerance(Case *test, const Arguments *arguments) {
  test->tolerance = (Tolerance){.relative = 1e-3, .absolute = 1e-7, .l2 = arguments->relative_l2};
  char *path = text_of("%s/data.json", test->folder);
  Failure failure = system_is_file(path) ? read_tolerances(path, &test->tolerance) : NULL;
  free(path);
  if (arguments->rtol >= 0) test->tolerance.relative = arguments->rtol;
  if (arguments->atol >= 0) test->tolerance.absolute = arguments->atol;
  return failure;
}

// Loads PREFIX_INDEX.pb, if the data set has it.
static Failure load_numbered(const char *folder, const char *prefix, size_t index, const tercel_port *port,
                             tercel_value **value, bool *found) {
  char *path = text_of("%s/%s_%zu.pb", folder, prefix, index);
  Failure failure = NULL;
  *found = system_is_file(path);
  if (*found && port) failure = load_protobuf(path, port, value);
  if (*found && !port)
    failure = text_of("there is a file %s_%zu.pb, but the model has no such %s", prefix, index, prefix);
  free(path);
  return failure;
}

static Failure bind_inputs(Case *test, const char *folder) {
  for (size_t i = 0;; i++) {
    const tercel_port *port = tercel_session_input(test->session, i);
    tercel_value *value = NULL;
    bool found = false;
    TRY(load_numbered(folder, "input", i, port, &value, &found));
    if (!port) return NULL;
    Failure failure = checked(tercel_context_set_input(test->context, tercel_port_name(port), value));
    tercel_value_release(value);
    TRY(failure);
  }
}

static Failure check_outputs(Case *test, const char *folder) {
  size_t compared = 0;
  for (size_t i = 0;; i++) {
    const tercel_port *port = tercel_session_output(test->session, i);
    tercel_value *expected = NULL;
    bool found = false;
    TRY(load_numbered(folder, "output", i, port, &expected, &found));
    if (!port) return compared ? NULL : text_of("there is no output_0.pb to compare with");
    if (!found) continue;
    Failure failure =
        compare_values(tercel_context_output(test->context, i), expected, test->tolerance, &test->worst_l2);
    tercel_value_release(expected);
    TRY(about(tercel_port_name(port), failure));
    compared++;
  }
}

static Failure run_data_set(Case *test, const char *name) {
  char *folder = text_of("%s/%s", test->folder, name);
  Failure failure = bind_inputs(test, folder);
  if (!failure) failure = checked(tercel_context_run(test->context));
  if (!failure) failure = check_outputs(test, folder);
  free(folder);
  return about(name, failure);
}

static Failure run_case(Case *test, const char *model, const Names *entries, const Arguments *arguments) {
  TRY(choose_tolerance(test, arguments));
  char *path = text_of("%s/%s", test->folder, model);
  Failure failure = checked(tercel_session_open(path, arguments->options, &test->session));
  free(path);
  TRY(failure);
  TRY(checked(tercel_context_create(test->session, NULL, &test->context)));
  size_t data_sets = 0;
  for (size_t i = 0; i < entries->count; i++) {
    if (!is_data_set(entries->items[i])) continue;
    TRY(run_data_set(test, entries->items[i]));
    data_sets++;
  }
  return data_sets ? NULL : text_of("there is no test_data_set_0 folder");
}

static void count_failure(CaseCounts *tally, const char *folder, Failure failure) {
  for (char *end = failure; (end = strchr(end, '\n'));) *end = ' ';
  print("FAIL %s: %s\n", folder, failure);
  free(failure);
  tally->failed++;
}

static void test_case(const char *folder, const char *model, const Names *entries, const Arguments *arguments,
                      CaseCounts *tally) {
  Case test = {.folder = folder};
  Failure failure = run_case(&test, model, entries, arguments);
  tercel_context_release(test.context);
  if (test.session) {
    tercel_session_release(tally->last_session);
    tally->last_session = test.session;
  }
  if (failure) {
    count_failure(tally, folder, failure);
    return;
  }
  tally->passed++;
  if (arguments->quiet) return;
  print("PASS %s", folder);
  if (arguments->relative_l2 >= 0) printf(": relative L2 error %.3g", test.worst_l2);
  putchar('\n');
}

// A case has model.onnx, or data sets beside a model of any name.
static const char *find_model(const Names *entries) {
  const char *model = "model.onnx";
  bool has_data = false;
  for (size_t i = 0; i < entries->count; i++) {
    if (strcmp(entries->items[i], "model.onnx") == 0) return entries->items[i];
    if (ends_with(entries->items[i], ".onnx") || ends_with(entries->items[i], ".tercel")) model = entries->items[i];
    has_data = has_data || is_data_set(entries->items[i]);
  }
  return has_data ? model : NULL;
}

static void test_folder(const char *folder, int depth, const Arguments *arguments, CaseCounts *tally) {
  Names entries;
  Failure failure = system_list(folder, &entries);
  if (failure) count_failure(tally, folder, failure);
  const char *model = find_model(&entries);
  if (model) test_case(folder, model, &entries, arguments, tally);
  fflush(stdout);
  for (size_t i = 0; !model && depth < MAX_FOLDER_DEPTH && i < entries.count; i++) {
    char *child = text_of("%s%s%s", folder, ends_with(folder, "/") ? "" : "/", entries.items[i]);
    if (system_is_folder(child)) test_folder(child, depth + 1, arguments, tally);
    free(child);
  }
  names_release(&entries);
}

Failure command_test(const Arguments *arguments) {
  CaseCounts tally = {0};
  for (size_t i = 0; i < arguments->operands.count; i++) {
    const char *folder = arguments->operands.items[i];
    size_t before = tally.passed + tally.failed;
    test_folder(folder, 0, arguments, &tally);
    if (tally.passed + tally.failed == before)
      count_failure(&tally, folder, text_of("holds no case with a model.onnx"));
  }
  tercel_session_release(tally.last_session);
  printf("%zu passed, %zu failed\n", tally.passed, tally.failed);
  return tally.failed ? text_of("%s", "") : NULL;
}
