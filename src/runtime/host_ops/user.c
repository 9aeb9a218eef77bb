// Runs the operators that callers register. All that can fail is done before or after their function.
#include "runtime/host_ops/user.h"

#include "runtime/host_ops/host.h"

static void release_outputs(void *context) {
  const tercel_call *call = context;
  for (int i = 0; i < call->node->output_count; i++) value_release(call->outputs[i]);
}

static bool is_on_host(const Value *value) {
  for (int64_t i = 0; value->kind == TERCEL_SEQUENCE && i < value->count; i++)
    if (value_items(value)[i]->device) return false;
  return !value->device;
}

static Value *input_on_host(const HostCall *host, int index) {
  Value *input = host_input(host, index);
  return input->kind == TERCEL_TENSOR ? host_tensor(host, index) : context_fetch(host->context, host->scratch, input);
}

void host_run_user_operator(HostCall *host, const UserOperator *user) {
  const OnnxNode *node = host->node;
  tercel_call *call = NEW(host->scratch, tercel_call, 1);
  call->node = node;
  call->inputs = NEW(host->scratch, Value *, node->input_count);
  call->attributes = NEW(host->scratch, Value *, node->attribute_count);
  call->outputs = NEW(host->scratch, Value *, node->output_count);
  arena_defer(host->scratch, release_outputs, call);
  for (int i = 0; i < node->input_count; i++)
    if (host_has_input(host, i)) call->inputs[i] = input_on_host(host, i);
  for (int i = 0; i < node->attribute_count; i++)
    call->attributes[i] = host_attribute_value(host, &node->attributes[i]);

  const char *reason = user->run(user->user, call);
  if (reason) fail(ERROR_ARGUMENT, "%s", reason);
  for (int i = 0; i < node->output_count; i++) {
    if (node->outputs[i] < 0) continue;
    if (!call->outputs[i] || !is_on_host(call->outputs[i]))
      fail(ERROR_ARGUMENT, "the operator's function did not set output %d to a host value", i);
    host_set(host, i, call->outputs[i]);
  }
}
