// Tells a caller that partitions graphs whether Tercel takes a node.
#include <string.h>

#include "api/api.h"
#include "onnx/lower/operators.h"

typedef struct Question {
  Bytes node;
  int64_t opset;
} Question;

static void answer(Arena *scratch, void *context) {
  const Question *question = context;
  REQUIRE_ARGUMENT(question->node.data, "node");
  OnnxNode node = onnx_read_lone_node(scratch, question->node, question->opset);
  if (!*node.domain && !strcmp(node.op, "Constant")) return; // the reader makes it an initialiser
  const char *refusal = operator_refusal(scratch, &node, NULL);
  if (refusal) fail(ERROR_UNSUPPORTED, "%s", refusal);
}

static void answer_in_scratch(void *question) { with_scratch_arena(answer, question); }

tercel_error *tercel_check_node(const void *node, size_t size, int64_t opset) {
  return api_call(answer_in_scratch, &(Question){{node, size}, opset});
}
