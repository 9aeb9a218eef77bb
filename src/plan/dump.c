// Prints a plan as text, for the "code" report and for the keys of tuning results.
#include "plan/plan.h"

const char *step_kind_name(StepKind kind) {
  static const char *const names[] = {"map",  "scatter", "matmul",    "conv",   "attention",
                                      "scan", "sort",    "recurrent", "forest", "detector"};
  return names[kind];
}

static void print_labelled(Text *text, const char *label, Dim dim) {
  text_printf(text, " %s", label);
  dim_print(text, dim);
}

static void print_expr(Text *text, const Expr *expr) {
  static const char *const kinds[] = {"literal", "index", "in_range", "load", "map", "reduce", "result", "bind"};
  text_printf(text, "    e%d = %s %s", expr->id, dtype_name(expr->type), kinds[expr->kind]);
  if (expr->op) text_printf(text, " %s", map_op_name(expr->op));
  if (expr->buffer) text_printf(text, " b%d", expr->buffer->id);
  if (expr->kind == EXPR_LITERAL && dtype_is_float(expr->type))
    text_printf(text, " %g", expr->literal.real);
  else if (expr->kind == EXPR_LITERAL)
    text_printf(text, " %lld", (long long)expr->literal.integer);
  for (int i = 0; i < COUNT_OF(expr->operands) && expr->operands[i]; i++)
    text_printf(text, " e%d", expr->operands[i]->id);
  bool has_limit = expr->kind == EXPR_IN_RANGE || expr->kind == EXPR_BIND;
  if (has_limit || expr->kind == EXPR_LOAD || expr->kind == EXPR_INDEX || !dim_is(expr->index, 0))
    print_labelled(text, "at ", expr->index);
  if (has_limit) print_labelled(text, "of ", expr->limit);
  if (expr->mask) text_printf(text, " if e%d", expr->mask->id);
  text_printf(text, "\n");
}

static void print_body(Text *text, const Body *body) {
  text_printf(text, "  for");
  for (int axis = 0; axis < body->axis_count; axis++) {
    print_labelled(text, body->row_axes >> axis & 1U ? "row " : "", body->axes[axis].variable);
    print_labelled(text, "< ", body->axes[axis].extent);
    text_printf(text, axis + 1 < body->axis_count ? "," : "\n");
  }
  for (int i = 0; i < body->exprs.count; i++) print_expr(text, body->exprs.items[i]);
  for (int i = 0; i < body->stores.count; i++) {
    const Store *store = &body->stores.items[i];
    text_printf(text, "    %s e%d to b%d", store->combine ? map_op_name(store->combine) : "store", store->value->id,
                store->buffer->id);
    print_labelled(text, "at ", store->index);
    if (store->mask) text_printf(text, " if e%d", store->mask->id);
    text_printf(text, "\n");
  }
}

static void print_matrix(Text *text, const char *name, const Matrix *matrix) {
  text_printf(text, "  %s b%d", name, matrix->buffer->id);
  if (matrix->index.indices) text_printf(text, " indexed by b%d", matrix->index.indices->id);
  print_labelled(text, "at ", matrix->offset);
  print_labelled(text, "strides ", matrix->row_stride);
  print_labelled(text, "", matrix->column_stride);
  if (matrix->split_exponent) text_printf(text, " split into halves");
  if (matrix->quant.bits)
    text_printf(text, " %d bits in blocks of %lld", matrix->quant.bits, (long long)matrix->quant.block_size);
  text_printf(text, "\n");
}

static void print_step(Text *text, const Step *step) {
  if (step->kind == STEP_MATMUL || step->kind == STEP_CONV) print_labelled(text, "depth ", step->gemm.k);
  if (step->kind == STEP_CONV) {
    const Image *image = &step->gemm.image;
    for (int axis = image->first_axis; axis < CONV_AXES; axis++)
      text_printf(text, axis == image->first_axis ? " window %d" : "x%d", image->axes[axis].taps);
    text_printf(text, " image b%d", image->buffer->id);
  }
  if (step->kind == STEP_ATTENTION)
    print_labelled(text, step->attention.rule.causal ? "causal keys " : "keys ", step->attention.keys);
  if (step->kind == STEP_RECURRENT) {
    print_labelled(text, "steps ", step->cell.steps);
    text_printf(text, " b%d to b%d", step->cell.inputs[CELL_GATES]->id, step->cell.result->id);
  }
  if (step_is_rowwise(step)) text_printf(text, " b%d to b%d", step->rowwise.source->id, step->rowwise.result->id);
  text_printf(text, "\n");
  if (step->prologue) print_body(text, &step->prologue->body);
  if (step->kind == STEP_MATMUL) print_matrix(text, "a", &step->gemm.a);
  if (step->kind == STEP_MATMUL || step->kind == STEP_CONV) print_matrix(text, "b", &step->gemm.b);
  if (step->kind == STEP_ATTENTION) {
    for (int i = ATTENTION_INPUT_Q; i <= ATTENTION_INPUT_V; i++) {
      if (step->attention.prologues[i]) print_body(text, &step->attention.prologues[i]->body);
      if (step->attention.computed[i]) print_body(text, &step->attention.computed[i]->body);
    }
    print_matrix(text, "q", &step->attention.q);
    print_matrix(text, "k", &step->attention.k);
    print_matrix(text, "v", &step->attention.v);
    for (int i = 0; i < ATTENTION_INPUTS; i++)
      if (step->attention.functions[i]) print_body(text, &step->attention.functions[i]->body);
  }
  print_body(text, &step->body);
}

void plan_dump(Text *text, const Plan *plan) {
  static const char *const kinds[] = {"input", "output", "weight", "temporary"};
  for (int i = 0; i < plan->buffers.count; i++) {
    const Buffer *buffer = plan->buffers.items[i];
    text_printf(text, "b%d: %s %s", i, kinds[buffer->kind], dtype_name(buffer->type));
    print_labelled(text, "", buffer->count);
    text_printf(text, "\n");
  }
  for (int i = 0; i < plan->steps.count; i++) {
    for (const LoopRegion *region = plan->steps.items[i]->region; region; region = region->outer) {
      dim_print(text, region->trips);
      text_printf(text, " times ");
    }
    text_printf(text, "step %d: %s", i, step_kind_name(plan->steps.items[i]->kind));
    if (plan->steps.items[i]->lane) text_printf(text, " in lane %d", plan->steps.items[i]->lane);
    print_step(text, plan->steps.items[i]);
  }
}
