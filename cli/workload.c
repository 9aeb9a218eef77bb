// A model opened as the command line says, with its inputs.
#include "workload.h"

#include <stdlib.h>
#include <string.h>

#include "output.h"
#include "progress.h"
#include "system.h"

Failure with_workload(const Arguments *arguments, Failure (*work)(Workload *workload)) {
  Workload workload = {.arguments = arguments};
  Failure failure = work(&workload);
  tercel_context_release(workload.context);
  feed_release(&workload.feed);
  tercel_session_release(workload.session);
  sizes_release(&workload.sizes);
  report_release(&workload.model);
  report_release(&workload.plan);
  return failure;
}

Failure workload_describe(Workload *workload) {
  return workload->model.text ? NULL : report_of_model(workload->arguments->operands.items[0], &workload->model);
}

Failure workload_apply_shapes(Workload *workload) {
  const Arguments *arguments = workload->arguments;
  if (!arguments->shapes.count) return NULL;
  TRY(workload_describe(workload));
  const Json *inputs = json_get(&workload->model.json, "inputs");
  for (size_t i = 0; i < arguments->shapes.count; i++)
    TRY(sizes_parse(&workload->sizes, inputs, arguments->shapes.items[i]));
  char *option = sizes_option(&workload->sizes, inputs);
  Failure failure = option ? checked(tercel_options_set(arguments->options, "shapes", option)) : NULL;
  free(option);
  return failure;
}

Failure workload_open(Workload *workload) {
  const Arguments *arguments = workload->arguments;
  TRY(workload_apply_shapes(workload));
  double start = system_seconds();
  TRY(progress_begin(arguments->options));
  Failure failure = checked(tercel_session_open(arguments->operands.items[0], arguments->options, &workload->session));
  progress_end(arguments->options);
  TRY(failure);
  TRY(checked(tercel_context_create(workload->session, NULL, &workload->context)));
  workload->load_seconds = system_seconds() - start;
  for (size_t i = 0; i < arguments->inputs.count; i++)
    TRY(feed_load(&workload->feed, workload->session, arguments->inputs.items[i]));
  return feed_bind(&workload->feed, workload->context);
}

Failure workload_check_output(const Workload *workload, const char *path) {
  const Feed *feed = &workload->feed;
  return path ? checked(tercel_check_output(path, workload->session, feed->path_count, feed->paths)) : NULL;
}

static Failure make_up_input(const Sizes *sizes, Feed *feed, const tercel_port *port, const Json *input,
                             char **guesses) {
  const char *name = tercel_port_name(port);
  if (feed_has(feed, name) || tercel_port_is_optional(port)) return NULL;
  if (tercel_port_kind(port) != TERCEL_TENSOR) return text_of("input '%s' is not a tensor; give it with --input", name);
  Shape shape;
  if (!sizes_resolve(sizes, input, &shape)) {
    if (shape.rank == 0) return text_of("the model declares no shape for input '%s'; give one with --shape", name);
    char *text = shape_text(shape);
    append(guesses, " %s=%s", name, text);
    free(text);
  }
  return feed_make_up(feed, port, shape);
}

// An engine keeps its shapes as the library's option has them: "ids:1x128,mask:1x128".
static Failure learn_hints(Workload *workload, const Json *inputs) {
  char *hints = text_of("%s", json_text(json_get(&workload->model.json, "engine"), "shapes"));
  Failure failure = NULL;
  for (char *hint = strtok(hints, ","); hint && !failure; hint = strtok(NULL, ",")) {
    char *colon = strrchr(hint, ':');
    if (!colon || !colon[1]) continue;
    *colon = '=';
    failure = sizes_parse(&workload->sizes, inputs, hint);
  }
  free(hints);
  return failure;
}

// The output that is bound to the same tensor as this input of a language model, as a generator would bind it; or NULL.
// Threads would write one cache at once.
static const char *present_of(const Workload *workload, const char *past) {
  const char *present = json_text(json_get(json_get(&workload->model.json, "decoder"), "shared_caches"), past);
  return *present && workload->arguments->threads <= 1 ? present : NULL;
}

static Failure share_caches(Workload *workload) {
  for (size_t i = 0; i < workload->feed.count; i++) {
    FeedEntry *entry = &workload->feed.entries[i];
    entry->output = present_of(workload, entry->name);
    if (entry->output) TRY(feed_move_to_device(entry, workload->session));
  }
  return NULL;
}

// A language model's sizes depend on each other, so the library proposes those of one token after a short prompt.
static void learn_decoder_shapes(Workload *workload, const Json *inputs) {
  const Json *shapes = json_get(json_get(&workload->model.json, "decoder"), "shapes");
  JSON_EACH (input, inputs) {
    const char *name = json_text(input, "name");
    Shape shape = {0};
    JSON_EACH (size, json_get(shapes, name)) {
      shape.sizes[shape.rank++] = (int64_t)size->number;
    }
    if (present_of(workload, name)) shape.sizes[2]++; // room for the new token
    if (shape.rank) sizes_learn(&workload->sizes, inputs, name, shape);
  }
  const Json *mask = json_get(shapes, "attention_mask");
  if (mask->count == 2)
    fprintf(stderr, "tercel: a language model: it runs token %.0f of a sequence; --shape sets other sizes\n",
            mask->items[1].number);
}

Failure workload_generate_inputs(Workload *workload) {
  TRY(workload_describe(workload));
  const Json *inputs = json_get(&workload->model.json, "inputs");
  const Feed *feed = &workload->feed;
  if (!feed->count && !workload->arguments->shapes.count) TRY(learn_hints(workload, inputs));
  bool takes_typical_step = !feed->count && !workload->sizes.count && !workload->arguments->ranges.count;
  if (takes_typical_step) learn_decoder_shapes(workload, inputs);
  for (size_t i = 0; i < feed->count; i++)
    sizes_learn(&workload->sizes, inputs, feed->entries[i].name, value_shape(feed->entries[i].value));
  char *guesses = NULL;
  Failure failure = NULL;
  const tercel_port *port = NULL;
  for (size_t i = 0; !failure && (port = tercel_session_input(workload->session, i)); i++)
    failure = make_up_input(&workload->sizes, &workload->feed, port, &inputs->items[i], &guesses);
  if (guesses) fputs("tercel: open sizes are taken as 1; --shape sets them:", stderr);
  if (guesses) print_lines(stderr, guesses);
  free(guesses);
  if (!failure && takes_typical_step) failure = share_caches(workload);
  return failure ? failure : feed_bind(feed, workload->context);
}

Failure workload_draw_inputs(const Workload *workload, uint64_t *seed, Feed *feed) {
  const Json *inputs = json_get(&workload->model.json, "inputs");
  const Words *shapes = &workload->arguments->shapes, *ranges = &workload->arguments->ranges;
  Sizes sizes = {0};
  char *guesses = NULL;
  Failure failure = NULL;
  for (size_t i = 0; !failure && i < shapes->count; i++) failure = sizes_parse(&sizes, inputs, shapes->items[i]);
  for (size_t i = 0; !failure && i < ranges->count; i++) failure = sizes_draw(&sizes, inputs, ranges->items[i], seed);
  const tercel_port *port = NULL;
  for (size_t i = 0; !failure && (port = tercel_session_input(workload->session, i)); i++) {
    if (!feed_has(&workload->feed, tercel_port_name(port)))
      failure = make_up_input(&sizes, feed, port, &inputs->items[i], &guesses);
  }
  free(guesses);
  sizes_release(&sizes);
  return failure;
}
