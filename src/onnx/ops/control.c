// Dropout, and the operators that have no parallel form and run as host steps.
#include "onnx/lower/compose.h"
#include "onnx/ops/random.h"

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
    {"Draw", INTERNAL_DOMAIN, 1, 1, NULL, 0, "-> draw"},
    {"Dropout", "", 1, 22, lower_dropout, 0, "data ~ratio training_mode -> output mask : ~is_test ~ratio@..11 ~seed"},
    {"Optional", "", 15, 28, NULL, 0, "input -> output : ~type"},
    {"OptionalGetElement", "", 15, 28, NULL, 0, "input -> output"},
    {"OptionalHasElement", "", 15, 28, NULL, 0, "input -> output"},
    {"RegexFullMatch", "", 20, 20, NULL, 0, "X -> Y : pattern"},
    {"SequenceErase", "", 11, 11, NULL, 0, "input_sequence position -> output_sequence"},
    {"SequenceMap", "", 17, 17, NULL, 0, "input_sequence ~additional_inputs* -> out_sequence* : body"},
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
