// Node order, captures, lifetimes, and the values that any segment can make again for itself.
#include "onnx/read/dataflow.h"

#include <string.h>

#include "base/table.h"
#include "onnx/lower/operators.h"

typedef LIST(int) ValueList;

// Its inputs, and what its subgraphs capture.
static ValueList values_used(Arena *scratch, const OnnxNode *node) {
  ValueList used = {0};
  for (int i = 0; i < node->input_count; i++)
    if (node->inputs[i] >= 0) LIST_PUSH(scratch, &used, node->inputs[i]);
  for (int i = 0; i < node->attribute_count; i++) {
    const OnnxGraph *inner = node->attributes[i].graph;
    for (int j = 0; inner && j < inner->capture_count; j++) LIST_PUSH(scratch, &used, inner->captures[j]);
  }
  return used;
}

static void set_producers(OnnxModel *model, const OnnxGraph *graph) {
  for (int n = 0; n < graph->node_count; n++)
    for (int i = 0; i < graph->nodes[n].output_count; i++)
      if (graph->nodes[n].outputs[i] >= 0) model->values.items[graph->nodes[n].outputs[i]].producer = n;
}

typedef struct Visit {
  ValueList used;
  int next_use;
  bool is_open, is_placed, is_needed;
} Visit;

static int *running_order(Arena *scratch, const OnnxModel *model, const OnnxGraph *graph, Visit *visits) {
  int *order = NEW(scratch, int, graph->node_count), *stack = NEW(scratch, int, graph->node_count), placed = 0;
  for (int root = 0; root < graph->node_count; root++) {
    int depth = 0;
    if (!visits[root].is_placed) stack[depth++] = root;
    while (depth) {
      Visit *visit = &visits[stack[depth - 1]];
      visit->is_open = true;
      if (visit->next_use == visit->used.count) {
        visit->is_placed = true;
        order[placed++] = stack[--depth];
        continue;
      }
      const OnnxValue *value = &model->values.items[visit->used.items[visit->next_use++]];
      if (value->graph != graph || value->producer < 0 || visits[value->producer].is_placed) continue;
      if (visits[value->producer].is_open) fail(ERROR_MODEL, "the graph has a cycle through '%s'", value->name);
      stack[depth++] = value->producer;
    }
  }
  return order;
}

static void mark_needed(const OnnxModel *model, const OnnxGraph *graph, Visit *visits, const int *values, int count) {
  for (int i = 0; i < count; i++) {
    const OnnxValue *value = &model->values.items[values[i]];
    if (value->graph == graph && value->producer >= 0) visits[value->producer].is_needed = true;
  }
}

// A node that no output depends on did no harm in an unchecked engine, even if it is refused today.
static void find_needed(const OnnxModel *model, const OnnxGraph *graph, const int *order, Visit *visits) {
  mark_needed(model, graph, visits, graph->outputs, graph->output_count);
  for (int n = graph->node_count; n--;) {
    const OnnxNode *node = &graph->nodes[order[n]];
    Visit *visit = &visits[order[n]];
    visit->is_needed = visit->is_needed || !node->is_unchecked || !operator_find(node);
    if (visit->is_needed) mark_needed(model, graph, visits, visit->used.items, visit->used.count);
  }
}

void dataflow_order(Arena *arena, Arena *scratch, OnnxModel *model, OnnxGraph *graph) {
  Visit *visits = NEW(scratch, Visit, graph->node_count);
  for (int n = 0; n < graph->node_count; n++) visits[n].used = values_used(scratch, &graph->nodes[n]);
  set_producers(model, graph);
  int *order = running_order(scratch, model, graph, visits), count = 0;
  find_needed(model, graph, order, visits);
  for (int n = 0; n < graph->node_count; n++)
    if (visits[order[n]].is_needed) order[count++] = order[n];
  graph->node_count = count;

  OnnxNode *sorted = NEW(arena, OnnxNode, graph->node_count);
  ValueList captures = {0};
  Table captured = {0};
  for (int n = 0; n < graph->node_count; n++) {
    sorted[n] = graph->nodes[order[n]];
    ValueList used = visits[order[n]].used;
    for (int i = 0; i < used.count; i++) {
      OnnxValue *value = &model->values.items[used.items[i]];
      if (value->graph == graph) {
        value->last_use = n;
      } else if (!table_get(&captured, &used.items[i], sizeof(int))) {
        table_put(scratch, &captured, &used.items[i], sizeof(int), value);
        LIST_PUSH(arena, &captures, used.items[i]);
      }
    }
  }
  for (int i = 0; i < graph->output_count; i++) model->values.items[graph->outputs[i]].last_use = graph->node_count;
  graph->nodes = sorted;
  graph->captures = captures.items;
  graph->capture_count = captures.count;
  set_producers(model, graph);
}

typedef struct Repeatable {
  OnnxModel *model;
  bool *is_derived; // by value: it follows from constants and sizes alone
  bool has_strings; // any node may then turn out to be a host step, which needs all of its inputs made
} Repeatable;

static bool is_one_of(const OnnxNode *node, const char *const *names, int count) {
  for (int i = 0; i < count; i++)
    if (!strcmp(node->op, names[i])) return true;
  return false;
}

static bool may_run_on_host(const OnnxNode *node) {
  static const char *const UNCERTAIN[] = {"If", "Loop", "NonMaxSuppression", "Scan"};
  const Operator *row = operator_find(node);
  return !row || !row->lower || strstr(node->op, "Sequence") || is_one_of(node, UNCERTAIN, COUNT_OF(UNCERTAIN));
}

static bool derives_outputs(const Repeatable *state, const OnnxNode *node) {
  static const char *const MEASURING[] = {"Shape", "Size"};
  if (may_run_on_host(node)) return false;
  if (is_one_of(node, MEASURING, COUNT_OF(MEASURING))) return true;
  for (int i = 0; i < node->input_count; i++) {
    int input = node->inputs[i];
    if (input >= 0 && !state->is_derived[input] && !state->model->values.items[input].initializer) return false;
  }
  return true;
}

static bool makes_strings(const OnnxNode *node) {
  const OnnxAttribute *to = onnx_attribute(node, "to");
  return to && to->ints && to->count && to->ints[0] == DT_STRING;
}

static void mark_repeatable(Repeatable *state, const OnnxGraph *graph) {
  OnnxValue *values = state->model->values.items;
  for (int n = 0; n < graph->node_count; n++) {
    const OnnxNode *node = &graph->nodes[n];
    bool is_derived = derives_outputs(state, node), is_host = may_run_on_host(node);
    state->has_strings |= makes_strings(node);
    for (int i = 0; i < node->output_count; i++) {
      int output = node->outputs[i];
      if (output < 0) continue;
      state->is_derived[output] = is_derived;
      values[output].is_repeatable = is_derived && values[output].last_use < graph->node_count;
    }
    for (int i = 0; is_host && i < node->input_count; i++)
      if (node->inputs[i] >= 0) values[node->inputs[i]].is_repeatable = false;
    for (int i = 0; i < node->attribute_count; i++)
      if (node->attributes[i].graph) mark_repeatable(state, node->attributes[i].graph);
  }
}

static void extend_lifetimes(OnnxValue *values, const OnnxGraph *graph) {
  for (int n = graph->node_count - 1; n >= 0; n--) {
    const OnnxNode *node = &graph->nodes[n];
    int needed_until = -1;
    for (int i = 0; i < node->output_count; i++)
      if (node->outputs[i] >= 0 && values[node->outputs[i]].is_repeatable)
        needed_until = MAX(needed_until, values[node->outputs[i]].last_use);
    for (int i = 0; i < node->input_count; i++)
      if (node->inputs[i] >= 0 && values[node->inputs[i]].graph == graph)
        values[node->inputs[i]].last_use = MAX(values[node->inputs[i]].last_use, needed_until);
    for (int i = 0; i < node->attribute_count; i++)
      if (node->attributes[i].graph) extend_lifetimes(values, node->attributes[i].graph);
  }
}

void dataflow_find_repeatable(Arena *scratch, OnnxModel *model) {
  Repeatable state = {.model = model, .is_derived = NEW(scratch, bool, model->values.count)};
  mark_repeatable(&state, model->graph);
  for (int i = 0; i < model->values.count; i++) {
    const OnnxValue *value = &model->values.items[i];
    state.has_strings |= value->type && value->type->element == DT_STRING;
    state.has_strings |= value->initializer && value->initializer->type == DT_STRING;
  }
  for (int i = 0; state.has_strings && i < model->values.count; i++) model->values.items[i].is_repeatable = false;
  extend_lifetimes(model->values.items, model->graph);
}
