// The operator table: one list of rows for each family file under ops/.
#ifndef TERCEL_ONNX_LOWER_OPERATORS_H
#define TERCEL_ONNX_LOWER_OPERATORS_H

#include "onnx/read/model.h"

#define MICROSOFT_DOMAIN "com.microsoft"
#define ML_DOMAIN "ai.onnx.ml"
#define PREVIEW_DOMAIN "ai.onnx.preview"
#define TRAINING_DOMAIN "ai.onnx.preview.training"
#define TRT_DOMAIN "trt"         // of the files that NVIDIA's Model Optimizer writes
#define INTERNAL_DOMAIN "tercel" // of the nodes that the reader and the generator add

typedef struct Op Op;

typedef struct Operator {
  const char *name, *domain;
  int first_opset;
  int last_version;      // the opset of the newest version of the operator that the row was checked against
  void (*lower)(Op *op); // NULL: it runs on the host
  int variant;           // tells apart the rows that share a function
  const char *signature; // all that it accounts for: see account.h
} Operator;

// Each list ends with a cleared row. A new family is named here and in operators.c.
extern const Operator elementwise_operators[], activation_operators[], cast_operators[], shape_operators[],
    movement_operators[], indexing_operators[], reduction_operators[], normalization_operators[], gemm_operators[],
    pool_operators[], control_operators[], sequence_operators[], algebra_operators[], attention_operators[],
    block_weight_operators[], classical_operators[], fused_attention_operators[], fused_operators[],
    integer_gemm_operators[], qlinear_operators[], quantize_operators[], random_operators[], recurrent_operators[],
    region_operators[], resize_operators[], signal_operators[], training_operators[], col2im_operators[],
    warp_operators[], experimental_operators[], generation_operators[], gguf_operators[], packing_operators[],
    diffusion_operators[], group_query_attention_operators[], linear_attention_operators[], loop_operators[],
    suppression_operators[], branch_operators[], expert_operators[], hybrid_operators[], block_attention_operators[];

const Operator *operator_find(const OnnxNode *node); // NULL if there is no row
int operator_newest_opset(const char *domain);       // that Tercel knows; 0 for a domain without operators
bool operator_is_random(const OnnxNode *node);
// A line that names the node and says why it cannot run, or NULL. Without a model, all outputs are taken as used.
const char *operator_refusal(Arena *arena, const OnnxNode *node, const OnnxModel *model);
// The table as Markdown.
void operators_describe(Arena *arena, Text *text);

#endif
