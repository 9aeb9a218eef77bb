// tercel inspect: what a model declares, and what it compiles to.
#include <stdlib.h>
#include <string.h>

#include "commands/commands.h"
#include "output.h"
#include "workload.h"

static void print_declared_shape(const Json *shape) {
  if (shape->kind == JSON_NULL) {
    printf("of unknown rank");
    return;
  }
  putchar('[');
  JSON_EACH (size, shape) {
    if (size != shape->items) printf(", ");
    if (size->kind == JSON_NUMBER)
      printf("%.0f", size->number);
    else
      print("%s", size->text ? size->text : "?");
  }
  putchar(']');
}

static void print_ports(const Json *model, const char *key) {
  printf("%s\n", key);
  JSON_EACH (port, json_get(model, key)) {
    print("  %s: %s%s%s ", json_text(port, "name"), json_number(port, "optional") != 0 ? "optional " : "",
          strcmp(json_text(port, "kind"), "sequence") == 0 ? "sequence of " : "", json_text(port, "type"));
    print_declared_shape(json_get(port, "shape"));
    putchar('\n');
  }
}

static void print_model(const Json *model) {
  const char *producer = json_text(model, "producer");
  print("graph '%s'%s%s, IR version %.0f\n", json_text(model, "graph"), *producer ? " from " : "", producer,
        json_number(model, "ir_version"));
  if (json_get(model, "engine")->count) print_engine(json_get(model, "engine"));
  print_ports(model, "inputs");
  print_ports(model, "outputs");
  printf("%.0f nodes, ", json_number(model, "nodes"));
  print_bytes(json_number(model, "initializer_bytes"));
  printf(" of initializers\n ");
  const Json *operators = json_get(model, "operators");
  JSON_EACH (entry, operators) {
    print("%s %s %.0f", entry == operators->items ? "" : ",", entry->key, entry->number);
  }
  putchar('\n');
  const Json *unsupported = json_get(model, "unsupported");
  if (unsupported->count) printf("unsupported\n");
  JSON_EACH (line, unsupported) {
    print("  %s\n", line->text);
  }
}

static void print_plan(const Json *plan) {
  const Json *segments = json_get(plan, "segments");
  printf("plan for ");
  print_placement(plan);
  JSON_EACH (segment, segments) {
    if (segments->count > 1)
      print(" graph '%s' from node %.0f\n", json_text(segment, "graph"), json_number(segment, "first_node"));
    JSON_EACH (kernel, json_get(segment, "kernels")) {
      print("  %-28s ", json_text(kernel, "name"));
      print_nodes(kernel);
      JSON_EACH (note, json_get(kernel, "notes")) print("      %s\n", note->text);
    }
  }
  JSON_EACH (step, json_get(plan, "host_steps")) {
    print("  on the host: %s (%s)\n", json_text(step, "node"), json_text(step, "op"));
  }
  printf("%.0f kernels\nmemory: ", json_number(plan, "kernel_count"));
  print_bytes(json_number(plan, "weight_bytes"));
  printf(" of weights, ");
  if (json_number(plan, "streamed_bytes")) {
    printf("of which ");
    print_bytes(json_number(plan, "streamed_bytes"));
    printf(" stream from the host, ");
  }
  printf("and ");
  print_bytes(json_number(plan, "arena_bytes"));
  printf(" of temporaries for each context\n");
}

static void print_fit(const Json *engine, const Json *loading) {
  if (!*json_text(engine, "parts_for")) return;
  const Json *kernels = json_get(loading, "kernels"), *weights = json_get(loading, "packed_weights");
  double kernels_used = json_number(kernels, "from_engine"), weights_used = json_number(weights, "from_engine");
  double kernels_held = json_number(json_get(engine, "kernels"), "count");
  double weights_held = json_number(json_get(engine, "packed_weights"), "count");
  bool all_fit = kernels_used >= kernels_held && weights_used >= weights_held;
  printf("device parts %s: it took %.0f of %.0f kernels and %.0f of %.0f packed weights\n",
         all_fit ? "fit this machine"
                 : "do not all fit this machine or are not trusted (see device_parts), so it rebuilds them",
         kernels_used, kernels_held, weights_used, weights_held);
}

static void print_code(const Json *code) {
  JSON_EACH (segment, json_get(code, "segments")) {
    putchar('\n');
    print_lines(stdout, json_text(segment, "plan"));
    JSON_EACH (kernel, json_get(segment, "kernels")) {
      if (!*json_text(kernel, "code")) continue;
      print("// ---- %s\n", json_text(kernel, "name"));
      char *text = escaped(json_text(kernel, "code"), TERCEL_ESCAPE_LINES);
      puts(text);
      free(text);
    }
  }
}

// A target other than this machine's own is planned without a device, since `auto` may find none that can run it.
static Failure choose_provider(const Arguments *arguments) {
  if (!arguments->target || (arguments->provider && strcmp(arguments->provider, "auto") != 0)) return NULL;
  tercel_devices *devices = NULL;
  TRY(checked(tercel_devices_list(&devices)));
  const tercel_device *first = tercel_devices_item(devices, 0);
  bool is_here = first && !strcmp(first->target, arguments->target);
  tercel_devices_release(devices);
  return is_here ? NULL : checked(tercel_options_set(arguments->options, "provider", "dry"));
}

// A run on provider dry ends with a device error at its first kernel, having compiled all up to there.
static Failure run_to_compile(Workload *workload) {
  tercel_error *error = tercel_context_run(workload->context);
  bool is_dry = !strcmp(tercel_session_provider(workload->session), "dry");
  if (!error || !is_dry || tercel_error_code(error) != TERCEL_ERROR_DEVICE) return checked(error);
  tercel_error_release(error);
  return NULL;
}

static bool is_whole(const Workload *workload) {
  const Json *segments = json_get(&workload->plan.json, "segments");
  return segments->count == 1 &&
         json_number(segments->items, "end_node") >= json_number(&workload->model.json, "nodes");
}

// Opening compiles a model whose sizes are all fixed. Any other needs a run.
static Failure compile(Workload *workload, Report *code, Report *loading) {
  size_t unsupported = json_get(&workload->model.json, "unsupported")->count;
  if (unsupported) return text_of("%zu unsupported node%s", unsupported, unsupported == 1 ? "" : "s");
  TRY(choose_provider(workload->arguments));
  TRY(workload_open(workload));
  TRY(report_of_context(workload->context, "plan", &workload->plan));
  if (!is_whole(workload) || workload->feed.count) {
    TRY(workload_generate_inputs(workload));
    TRY(run_to_compile(workload));
    TRY(report_of_context(workload->context, "plan", &workload->plan));
  }
  TRY(report_of_context(workload->context, "loading", loading));
  return workload->arguments->code ? report_of_context(workload->context, "code", code) : NULL;
}

static Failure inspect(Workload *workload) {
  TRY(workload_describe(workload));
  if (!workload->arguments->json) print_model(&workload->model.json);
  fflush(stdout);
  Report code = {0}, loading = {0};
  Failure failure = compile(workload, &code, &loading);
  if (workload->arguments->json) {
    printf("{\"model\": %s, \"plan\": %s, \"loading\": %s, \"code\": %s}\n", workload->model.text,
           failure ? "null" : workload->plan.text, loading.text ? loading.text : "null",
           code.text ? code.text : "null");
  } else if (!failure) {
    print_plan(&workload->plan.json);
    if (!strcmp(tercel_session_provider(workload->session), "dry") && !is_whole(workload))
      printf("the rest of the model depends on data, so only a device can plan it\n");
    print_fit(json_get(&workload->model.json, "engine"), &loading.json);
    print_code(&code.json);
  }
  report_release(&code);
  report_release(&loading);
  return failure;
}

Failure command_inspect(const Arguments *arguments) { return with_workload(arguments, inspect); }
