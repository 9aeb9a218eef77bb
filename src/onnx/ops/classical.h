// What the operators of ai.onnx.ml share. Their rows are in classical.c.
#ifndef TERCEL_ONNX_OPS_CLASSICAL_H
#define TERCEL_ONNX_OPS_CLASSICAL_H

#include "onnx/ops/parts.h"

// In the order of TreeEnsemble's numbers, which the signatures of the other operators follow.
typedef enum PostTransform { POST_NONE, POST_SOFTMAX, POST_LOGISTIC, POST_SOFTMAX_ZERO, POST_PROBIT } PostTransform;

Reals attr_numbers(const Op *op, const char *name);                 // from a list or a tensor; empty if absent
Node *attr_vector(const Op *op, const char *name, double fallback); // float32; the fallback has rank 0
Node *table_of(Graph *graph, DType type, int count, const double *values);
Node *feature_rows(Op *op, DType type); // input 0 as [rows, features]; a vector is one row

Node *post_transform(PostTransform transform, Node *scores); // of [rows, classes]
// The scores of two classes from the one [rows, 1] of the second: a probability, or a margin that is then transformed.
Node *two_class_scores(PostTransform transform, Node *score, bool is_probability);
int class_count(const Op *op, const char *integer_labels);
// Sets output 0 from each row's class [rows, 1]. Where the labels are strings, the reader has added a node that looks
// them up, so the output is the class's number.
void out_labels(Op *op, const char *integer_labels, Node *classes);

void lower_tree_ensemble(Op *op), lower_tree_classifier(Op *op), lower_tree_regressor(Op *op);
void lower_linear_classifier(Op *op), lower_linear_regressor(Op *op);
void lower_svm_classifier(Op *op), lower_svm_regressor(Op *op);

#endif
