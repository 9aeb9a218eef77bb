// Where the rows of Q, K and V lie in global memory, and the values of the optional inputs. Every attention generator
// takes its addresses from here.
#include "kernels/attention/attention.h"

static Dim axis_variable(const AttentionKernel *a, int axis) { return a->gen->step->body.axes[axis].variable; }

Val attention_head_offset(const AttentionKernel *a, Dim offset) {
  const IndexScope *scope = scope_with(a->gen, NULL, axis_variable(a, ATTENTION_AXIS_BATCH), a->batch);
  return gen_dim(a->gen, scope_with(a->gen, scope, axis_variable(a, ATTENTION_AXIS_HEAD), a->head), offset);
}

HeadMatrix attention_head_matrix(const AttentionKernel *a, const AttentionOperand *operand) {
  return (HeadMatrix){a, operand->matrix, attention_head_offset(a, operand->matrix->offset)};
}

static Val evaluate(const AttentionKernel *a, const ElementFunction *function, Val query, Val column) {
  Point point = {.at = {a->batch, a->head, query, column}};
  return evaluator_value(evaluator_create(a->gen, &function->body, 1), &point, function->value).at[0];
}

KirAddress head_matrix_element(const HeadMatrix *head, Val row, Val column) {
  const AttentionKernel *a = head->a;
  KirBuilder *k = a->k;
  const ElementFunction *table = a->desc->functions[ATTENTION_INPUT_KEY_ROWS];
  if (table && head->matrix != a->query.matrix)
    row = evaluate(a, table, k_int(k, 0), attention_clamp_row(a, &a->key, row));
  Val row_start = k_add(k, head->start, k_mul(k, row, gen_size(a->gen, head->matrix->row_stride)));
  return gen_element(a->gen, head->matrix->buffer, k_add(k, row_start, column));
}

Val attention_row_count(const AttentionKernel *a, const AttentionOperand *operand) {
  Val rows = gen_size(a->gen, operand->rows);
  if (operand->matrix == a->query.matrix || !a->readable_keys) return rows;
  return k_binary(a->k, KIR_MIN, rows, k_with(a->k, KIR_MAX, a->readable_keys, 0));
}

Val attention_clamp_row(const AttentionKernel *a, const AttentionOperand *operand, Val row) {
  Val last = k_plus(a->k, attention_row_count(a, operand), -1);
  return k_binary(a->k, KIR_MIN, row, a->readable_keys ? k_with(a->k, KIR_MAX, last, 0) : last);
}

Val attention_input_at(const AttentionKernel *a, AttentionInput input, Val query, int column) {
  const ElementFunction *function = a->desc->functions[input];
  return function ? evaluate(a, function, attention_clamp_row(a, &a->query, query), k_int(a->k, column)) : 0;
}

// Query heads that share a KV head show in the offset as a division of the head's number.
static Dim group_size_in(Dim offset, Dim head) {
  Dim group_size = dim_const(1);
  for (int i = 0; offset.sum && i < offset.sum->count; i++) {
    const DimProduct *product = offset.sum->terms[i].product;
    for (int j = 0; j < product->count; j++)
      if (product->atoms[j]->kind == ATOM_DIV && dim_same(product->atoms[j]->a, head))
        group_size = product->atoms[j]->b;
  }
  return group_size;
}

bool attention_head_strides(const AttentionKernel *a, const Matrix *matrix, HeadStrides *strides) {
  Dim head = axis_variable(a, ATTENTION_AXIS_HEAD), rest;
  if (!dim_split_linear(matrix->offset, axis_variable(a, ATTENTION_AXIS_BATCH), &strides->batch_stride, &rest))
    return false;
  strides->group_size = group_size_in(rest, head);
  if (!dim_is(strides->group_size, 1)) {
    // Writing the head as kv_head * group_size + member makes the division vanish.
    DimPool *pool = dim_as_atom(head)->pool;
    Dim kv_head = dim_index(pool, a->desc->heads), member = dim_index(pool, strides->group_size);
    Dim expanded = dim_add(dim_mul(kv_head, strides->group_size), member);
    rest = dim_substitute(rest, 1, &head, &expanded);
    head = kv_head;
  }
  if (!dim_split_linear(rest, head, &strides->head_stride, &strides->offset)) return false;
  return !dim_has_index(strides->offset) && !dim_has_index(strides->batch_stride) &&
         dim_low(strides->batch_stride) >= 0 && dim_low(strides->head_stride) >= 0;
}

static bool reads_aligned_matrix(const AttentionKernel *a, const Axis *axes, const Expr *load, Matrix *matrix) {
  if (load->kind != EXPR_LOAD || load->mask || !dtype_is_float(load->buffer->type) || load->buffer->type == DT_F64)
    return false;
  *matrix = (Matrix){.buffer = load->buffer};
  int vector = VECTOR_BYTES / dtype_size(load->buffer->type);
  Dim rest;
  return dim_split_linear(load->index, axes[ATTENTION_AXIS_KEY].variable, &matrix->column_stride, &rest) &&
         dim_split_linear(rest, axes[ATTENTION_AXIS_QUERY].variable, &matrix->row_stride, &matrix->offset) &&
         dim_is(matrix->column_stride, 1) && !dim_has_index(matrix->row_stride) &&
         dim_proves_multiple(matrix->row_stride, vector) && dim_proves_multiple(matrix->offset, vector) &&
         attention_head_strides(a, matrix, &(HeadStrides){0}) && dim_decide_le(a->desc->keys, matrix->row_stride);
}

const Expr *attention_bias_matrix(const AttentionKernel *a, Matrix *matrix) {
  const Body *body = &a->desc->functions[ATTENTION_INPUT_BIAS]->body;
  const Expr *largest = NULL;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *load = body->exprs.items[i];
    Matrix read;
    if (!reads_aligned_matrix(a, body->axes, load, &read)) continue;
    if (largest && dim_hint(load->buffer->count) <= dim_hint(largest->buffer->count)) continue;
    largest = load;
    *matrix = read;
  }
  return largest;
}
