// Control flow, and the operators that have no parallel form and run as host steps.
#include "onnx/lower/compose.h"
#include "onnx/lower/lowering.h"
#include "onnx/ops/random.h"

// The branch that the condition picks joins the segment. If it cannot do so whole, the If is a host step.
static void lower_if(Op *op) {
  const char *name = in_int(op, 0, 0) ? "then_branch" : "else_branch";
  const OnnxAttribute *attribute = attr_any(op, name);
  REQUIRE(attribute && attribute->graph, "attribute '%s' is missing", name);
  const OnnxGraph *branch = attribute->graph;
  REQUIRE(branch->output_count == op->node->output_count, "the %s has %d outputs, but the node has %d", name,
          branch->output_count, op->node->output_count);
  lowering_inline(op->lowering, branch);
  for (int i = 0; i < branch->output_count; i++) out_tensor(op, i, lowering_tensor(op->lowering, branch->outputs[i]));
}

static void lower_dropout(Op *op) {
  Node *x = in(op, 0);
  double ratio = in_int(op, 2, 0) ? in_real(op, 1, 0.5) : 0;
  REQUIRE(ratio >= 0 && ratio < 1, "the ratio must be at least 0 and below 1, but is %g", ratio);
  Node *is_kept = g_broadcast(g_number(op->graph, DT_BOOL, 1), x->shape), *zero = number_like(x, 0);
  if (ratio > 0) is_kept = logical_not(g_with_number(MAP_LT, random_fractions(op, x->shape, 0), ratio));
  out(op, 0, g_select(is_kept, g_with_number(MAP_MUL, x, 1 / (1 - ratio)), zero));
  out(op, 1, g_cast(is_kept, op->opset < 10 ? x->type : DT_BOOL));
}

const Operator control_operators[] = {
    {"ConcatFromSequence", "", 11, 11, NULL, 0, "input_sequence -> concat_result : axis new_axis"},
    {"Draw", INTERNAL_DOMAIN, 1, 1, NULL, 0, "-> draw"},
    {"Dropout", "", 1, 22, lower_dropout, 0, "data ~ratio training_mode -> output mask : ~is_test ~ratio@..11 ~seed"},
    {"If", "", 1, 25, lower_if, 0, "cond -> outputs* : ~else_branch ~then_branch"},
    {"NonMaxSuppression", "", 10, 11, NULL, 0,
     "boxes scores max_output_boxes_per_class iou_threshold score_threshold -> selected_indices : "
     "center_point_box"},
    {"Optional", "", 15, 28, NULL, 0, "input -> output : ~type"},
    {"OptionalGetElement", "", 15, 28, NULL, 0, "input -> output"},
    {"OptionalHasElement", "", 15, 28, NULL, 0, "input -> output"},
    {"RegexFullMatch", "", 20, 20, NULL, 0, "X -> Y : pattern"},
    {"SequenceAt", "", 11, 11, NULL, 0, "input_sequence position -> tensor"},
    {"SequenceConstruct", "", 11, 11, NULL, 0, "inputs* -> output_sequence"},
    {"SequenceEmpty", "", 11, 11, NULL, 0, "-> output : dtype"},
    {"SequenceErase", "", 11, 11, NULL, 0, "input_sequence position -> output_sequence"},
    {"SequenceInsert", "", 11, 11, NULL, 0, "input_sequence tensor position -> output_sequence"},
    {"SequenceLength", "", 11, 11, NULL, 0, "input_sequence -> length"},
    {"SequenceMap", "", 17, 17, NULL, 0, "input_sequence ~additional_inputs* -> out_sequence* : body"},
    {"SplitToSequence", "", 11, 24, NULL, 0, "input split -> output_sequence : axis ~keepdims"},
    {"StringConcat", "", 20, 20, NULL, 0, "X Y -> Z"},
    {"Tokenizer", MICROSOFT_DOMAIN, 1, 1, NULL, 0, "X -> Y : mark mincharnum pad_value separators tokenexp"},
    {"StringNormalizer", "", 10, 10, NULL, 0,
     "X -> Y : case_change_action=NONE|LOWER|UPPER is_case_sensitive locale stopwords"},
    {"StringSplit", "", 20, 20, NULL, 0, "X -> Y Z : delimiter maxsplit"},
    {"TfIdfVectorizer", "", 9, 9, NULL, 0,
     "X -> Y : max_gram_length max_skip_count min_gram_length mode=TF|IDF|TFIDF ngram_counts ngram_indexes "
     "pool_int64s pool_strings ~weights"},
    {"Unique", "", 11, 28, NULL, 0, "X -> Y indices inverse_indices counts : axis sorted"},
    {0},
};
