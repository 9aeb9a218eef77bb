// The operators that tercel bench --op knows: their tensors, their node, and their results in float64.
#ifndef TERCEL_CLI_BENCH_OPERATOR_H
#define TERCEL_CLI_BENCH_OPERATOR_H

#include "formats/element.h"

enum { MAX_OPERANDS = 7, MAX_SIZES = 7 };

typedef struct BenchOperand {
  const char *name;
  Shape shape;
  bool is_constant;
  double scale; // floats are uniform within this of `centre`
  double centre;
  const char *output;  // or NULL: a further output, which is bound to the same tensor
  tercel_type integer; // if not 0, it holds integers of this type instead
  int64_t least, most; // of those integers
  tercel_value *value;
} BenchOperand;

typedef struct Attribute {
  const char *name;
  int count; // 0 for a single number; otherwise the number is repeated as a list
  int64_t number;
  const char *text; // if not NULL, it takes the number's place
} Attribute;

// A node that comes before the operator. Its lists end at the first name that is NULL.
typedef struct EarlierNode {
  const char *op, *domain;
  const char *inputs[2], *outputs[2];
  Attribute attribute;
} EarlierNode;

// One operator at one size.
typedef struct Problem {
  int64_t sizes[MAX_SIZES];
  bool has_bias, is_causal;
  // BenchOperator.describe fills in these.
  const char *op, *domain;             // `domain` is NULL for ONNX's own
  const char *second_output;           // if the operator must have one; it is no output of the model
  BenchOperand operands[MAX_OPERANDS]; // up to the first without a name
  Attribute attributes[4];             // likewise
  const EarlierNode *earlier;          // or NULL; up to the first without an op
  const char *inputs[MAX_OPERANDS];    // if the operator does not simply take the operands
  Shape result;
  tercel_type result_integer; // 0 for a float result
  bool takes_only_float32;
  double terms;         // that the reference adds up for one element
  double flops;         // of its GEMMs; 0 if it has none
  double read_elements; // 0 if it reads its operands whole
} Problem;

typedef struct BenchOperator {
  const char *name, *form, *example; // the last two are of --size
  int least_sizes, most_sizes;       // those left out are 0
  void (*describe)(Problem *problem);
  double (*reference)(const Problem *problem, int64_t index); // NULL if the CPU provider is the only judge
} BenchOperator;

// operator.c
Failure operator_named(const char *name, const BenchOperator **found); // in any letter case

// operator_model.c
// Writes it as an ONNX model. The caller frees `*model`, after a failure too.
Failure problem_model(const Problem *problem, tercel_type type, uint8_t **model, size_t *size);

#endif
