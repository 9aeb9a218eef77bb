// Looks operators up in the table, and lists what it has and what a model lacks.
#include "onnx/lower/operators.h"

#include <stdlib.h>
#include <string.h>

#include "base/escape.h"
#include "onnx/lower/account.h"
#include "onnx/lower/segment.h"

static const Operator *const FAMILIES[] = {
    elementwise_operators,
    activation_operators,
    cast_operators,
    shape_operators,
    movement_operators,
    indexing_operators,
    reduction_operators,
    normalization_operators,
    gemm_operators,
    pool_operators,
    control_operators,
    sequence_operators,
    algebra_operators,
    attention_operators,
    block_weight_operators,
    classical_operators,
    fused_attention_operators,
    fused_operators,
    integer_gemm_operators,
    qlinear_operators,
    quantize_operators,
    random_operators,
    recurrent_operators,
    region_operators,
    resize_operators,
    signal_operators,
    training_operators,
    col2im_operators,
    warp_operators,
    experimental_operators,
    generation_operators,
    gguf_operators,
    packing_operators,
    diffusion_operators,
    group_query_attention_operators,
    linear_attention_operators,
    loop_operators,
    suppression_operators,
    branch_operators,
    expert_operators,
    hybrid_operators,
    block_attention_operators,
};

// Of several rows for one operator, the newest that the node's opset has, or else the first.
const Operator *operator_find(const OnnxNode *node) {
  for (int family = 0; family < COUNT_OF(FAMILIES); family++) {
    const Operator *found = NULL;
    for (const Operator *row = FAMILIES[family]; row->name; row++) {
      if (*row->name != *node->op || strcmp(row->name, node->op) != 0 || strcmp(row->domain, node->domain) != 0)
        continue;
      if (!found || row->first_opset <= node->opset) found = row;
    }
    if (found) return found;
  }
  return NULL;
}

int operator_newest_opset(const char *domain) {
  static const struct {
    const char *domain;
    int opset;
  } NEWEST[] = {{"", 29},       {ML_DOMAIN, 5}, {PREVIEW_DOMAIN, 1}, {TRAINING_DOMAIN, 1}, {MICROSOFT_DOMAIN, 1},
                {TRT_DOMAIN, 1}};
  for (int i = 0; i < COUNT_OF(NEWEST); i++)
    if (!strcmp(domain, NEWEST[i].domain)) return NEWEST[i].opset;
  return 0;
}

bool operator_is_random(const OnnxNode *node) {
  for (const Operator *row = random_operators; row->name; row++)
    if (!strcmp(row->name, node->op) && !strcmp(row->domain, node->domain)) return true;
  return false;
}

static const char *domain_name(const char *domain) { return *domain ? domain : "ai.onnx"; }

const char *operator_refusal(Arena *arena, const OnnxNode *node, const OnnxModel *model) {
  const Operator *row = operator_find(node);
  Text reasons = {.arena = arena}, line = {.arena = arena};
  if (row && !account_refuses(row, node, model, &reasons)) return NULL;
  text_printf(&line, "node '%s': operator %s, domain %s", node->name, node->op, domain_name(node->domain));
  if (node->opset) text_printf(&line, ", opset %d", node->opset);
  if (row) text_printf(&line, ": %s", text_string(&reasons));
  return arena_escape(arena, text_string(&line), ESCAPE_LINE);
}

static int list_unsupported(const OnnxModel *model, const OnnxGraph *graph, const NodeFilter *excused, Text *lines) {
  int count = 0;
  for (const OnnxNode *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
    bool is_excused = excused && !operator_find(node) && excused->takes(excused->context, node);
    const char *refusal = is_excused ? NULL : operator_refusal(lines->arena, node, model);
    if (refusal) {
      text_printf(lines, "  %s\n", refusal);
      count++;
    }
    for (int i = 0; i < node->attribute_count; i++)
      if (node->attributes[i].graph) count += list_unsupported(model, node->attributes[i].graph, excused, lines);
  }
  return count;
}

int onnx_list_unsupported(const OnnxModel *model, Text *lines) {
  return list_unsupported(model, model->graph, NULL, lines);
}

int onnx_list_unsupported_except(const OnnxModel *model, NodeFilter excused, Text *lines) {
  return list_unsupported(model, model->graph, &excused, lines);
}

static int compare_rows(const void *first, const void *second) {
  const Operator *a = first, *b = second;
  int order = strcmp(a->domain, b->domain);
  if (!order) order = strcmp(a->name, b->name);
  return order ? order : a->first_opset - b->first_opset;
}

void operators_describe(Arena *arena, Text *text) {
  LIST(Operator) rows = {0};
  for (int family = 0; family < COUNT_OF(FAMILIES); family++)
    for (const Operator *row = FAMILIES[family]; row->name; row++)
      if (strcmp(row->domain, INTERNAL_DOMAIN) != 0) LIST_PUSH(arena, &rows, *row);
  if (rows.items) qsort(rows.items, (size_t)rows.count, sizeof *rows.items, compare_rows);
  for (int i = 0; i < rows.count; i++) {
    const Operator *row = &rows.items[i];
    if (!i || strcmp(row->domain, row[-1].domain) != 0)
      text_printf(text,
                  "\n## %s\n\nThe newest known opset is %d.\n\n"
                  "| operator | from opset | newest version | runs on | signature |\n|---|---|---|---|---|\n",
                  domain_name(row->domain), operator_newest_opset(row->domain));
    text_printf(text, "| %s | %d | %d | %s | `", row->name, row->first_opset, row->last_version,
                row->lower ? "device" : "host");
    for (const char *at = row->signature; *at; at++) text_printf(text, "%s%c", *at == '|' ? "\\" : "", *at);
    text_printf(text, "` |\n");
  }
}
