// Tells a caller that partitions graphs whether Tercel takes a node.
#include <string.h>

#include "api/api.h"
#include "onnx/lower/operators.h"

typedef struct CheckNodeArguments {
  Bytes node;
  int64_t opset;
} CheckNodeArguments;

static void check_node(Arena *scratch, void *context) {
  const CheckNodeArguments *call = context;
  REQUIRE_ARGUMENT(call->node.data, "node");
  OnnxNode node = onnx_read_lone_node(scratch, call->node, call->opset);
  if (!*node.domain && !strcmp(node.op, "Constant")) return; // the reader makes it an initialiser
  const char *refusal = operator_refusal(scratch, &node, NULL);
  if (refusal) fail(ERROR_UNSUPPORTED, "%s", refusal);
}

tercel_error *tercel_check_node(const void *node, size_t size, int64_t opset) {
  return api_call_with_scratch(check_node, &(CheckNodeArguments){{node, size}, opset});
}
